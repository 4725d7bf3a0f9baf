"""A client's side of leases: querying for rows, running a custom sampler, and acknowledging or releasing rows."""

import time
from collections.abc import Sequence

from tidemill.store.client.context import ClientContext, checked_name, integer
from tidemill.store.errors import StoreError, UnavailableError
from tidemill.store.meta import BatchMeta, field_names, pick
from tidemill.store.protocol import wire
from tidemill.store.protocol.transport import Operation
from tidemill.store.protocol.wire import ReplyHeader, RowQuery
from tidemill.store.samplers import Candidate, CustomSampler, EqualTokens, Sampler, WholeGroups

_RETRY_WITHIN_S = 2.0


def row_query(
    data_fields: Sequence[str], batch_size: int, sampler: Sampler | None, versions: Sequence[int | None]
) -> RowQuery:
    fields = tuple(checked_name(name, "A field's name") for name in field_names(data_fields))
    count = _positive(batch_size, "batch_size")
    oldest, newest = (None if each is None else integer(each, "A policy version") for each in versions)
    wire.check_cells(len(fields), count)
    match sampler:
        case WholeGroups(size):
            return RowQuery(fields, count, oldest, newest, _positive(size, "A group's size"))
        case EqualTokens():
            size, ranks = _positive(sampler.group_size, "group_size"), _positive(sampler.ranks, "ranks")
            if not 0 <= (rank := integer(sampler.rank, "rank")) < ranks:
                raise StoreError(f"There is no rank {rank} among {ranks}: ranks count from 0.")
            return RowQuery(fields, count, oldest, newest, size, ranks, rank, sampler.field)
    if sampler is not None and (isinstance(sampler, type) or not callable(sampler)):
        raise StoreError(f"A sampler is WholeGroups(...), EqualTokens(...) or a function, and not {sampler!r:.80}.")
    return RowQuery(fields, count, oldest, newest)


def _positive(value: int, name: str) -> int:
    if (number := integer(value, name)) < 1:
        raise StoreError(f"{name} must be at least 1.")
    return number


def sample(context: ClientContext, offer: wire.Offer, sampler: CustomSampler) -> Operation[ReplyHeader]:
    """Offer the ready rows to a custom sampler and claim its choice, retrying until a claim succeeds."""
    deadline, fields = time.monotonic() + offer.timeout_s, offer.query.fields
    while True:
        response = yield from context.call(offer.step, offer, reconnects=True)  # it may be suspended in the sampler
        if response.reply.error == "timeout" and offer.after >= 0:
            raise TimeoutError(f"The sampler chose no batch. {response.reply.message}")
        reply = response.checked()
        lengths = zip(*wire.unpack_table(response.payload[0], len(fields), len(reply.rows)), strict=True)
        by_field = (dict(zip(fields, each, strict=True)) for each in lengths)
        chosen = sampler(list(map(Candidate, reply.rows, reply.groups, reply.versions, by_field)), offer.query.count)
        if chosen:
            rows = [each.row for each in chosen if isinstance(each, Candidate)]
            if len(set(rows).intersection(reply.rows)) < len(chosen):
                raise StoreError("A sampler must return some of the candidates that it was given, each once.")
            claim = yield from context.call(offer.step, wire.Claim(offer.step, offer.task_name, rows), reconnects=True)
            if claim.reply.error != "stale":  # stale means that another consumer claimed a row first
                return claim.checked()
        elif time.monotonic() >= deadline:
            raise TimeoutError(f"The sampler chose no batch from {len(reply.rows)} ready rows.")
        offer.after = -1 if chosen else reply.number
        offer.timeout_s = max(0.0, deadline - time.monotonic())


def settle(context: ClientContext, meta: BatchMeta, *, finished: bool) -> Operation[None]:
    by_step = context.by_step(meta)
    if by_step and meta.task_name is None:
        raise StoreError("Only rows that came from get_meta, under one task name, can be acknowledged or released.")
    calls = [
        wire.Settle(step, meta.task_name or "", pick(meta.rows, at), pick(meta._leases, at), finished)
        for step, at in by_step.items()
    ]
    started = time.monotonic()
    try:
        yield from context.call_all(calls)
    except UnavailableError:
        if time.monotonic() - started > _RETRY_WITHIN_S:
            raise
        # A consumer that was suspended may have sent this on a connection that the store had already closed.
        yield from context.call_all(calls, reconnects=True)
