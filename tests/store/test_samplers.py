import asyncio
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from tests.waiting import until, until_async
from tidemill import store
from tidemill.store.controller.balance import balance


def numbers(client, meta):
    return client.get_columns(meta.select(fields=["n"]))["n"]


def test_only_whole_groups_go_out_whoever_put_their_rows(client, step):
    def take(size):
        return numbers(client, client.get_meta(["n"], size, step, "train", 0, sampler=store.WholeGroups(3)))

    client.put({"n": ["a0", "b0", "a1", "b1"]}, global_step=step, group=["a", "b", "a", "b"])
    with pytest.raises(TimeoutError, match="4 are in groups of fewer than 3"):
        take(3)
    client.put({"n": ["b2"]}, global_step=step, group="b")
    assert take(3) == ["b0", "b1", "b2"]
    client.put({"n": ["c0", "c1", "c2", "a2"]}, global_step=step, group=[7, 7, 7, "a"])
    assert take(6) == ["a0", "a1", "a2", "c0", "c1", "c2"]


def test_without_labels_neighbours_are_a_group_and_it_waits_for_its_last_field(client, step):
    meta = client.put({"n": list(range(6))}, global_step=step)
    client.put({"score": [0, 0, 0, 0]}, metadata=meta.select([5, 1, 2, 4]))
    assert numbers(client, client.get_meta(["score"], 2, step, "train", 0, sampler=store.WholeGroups(2))) == [4, 5]
    with pytest.raises(TimeoutError):
        client.get_meta(["score"], 2, step, "train", 0, sampler=store.WholeGroups(2))


async def test_ranks_get_equal_tokens_and_a_rank_that_restarts_gets_its_share_again(server, client, step):
    lengths = [int(length) for length in random.Random(0).choices(range(10, 2000), k=64)]

    def ask(client, rank):
        sampler = store.EqualTokens(field="tokens", rank=rank, ranks=4, group_size=2)
        return client.get_meta_async(["tokens", "n"], 16, step, "train", sampler=sampler)

    early = [asyncio.create_task(ask(client, rank)) for rank in range(3)]
    await until_async(lambda: client.stats().waiting_consumers == 3)
    client.put({"tokens": [torch.zeros(length, 2) for length in lengths], "n": list(range(64))}, global_step=step)
    with store.connect(server.address) as doomed:
        first_try = await ask(doomed, 3)
    shares = [numbers(client, meta) for meta in [*await asyncio.gather(*early), await ask(client, 3)]]

    assert shares[3] == numbers(client, first_try)
    assert sorted(n for share in shares for n in share) == list(range(64))
    assert all(len(share) == 16 and {n ^ 1 for n in share} == set(share) for share in shares)
    tokens = [sum(lengths[n] for n in share) for share in shares]
    assert max(tokens) < 1.01 * min(tokens)


@given(st.integers(1, 6), st.integers(1, 6), st.data())
def test_balanced_shares_are_a_partition_and_differ_by_no_more_than_one_row(shares, size, data):
    weights = data.draw(st.lists(st.integers(0, 1000), min_size=shares * size, max_size=shares * size))
    members = balance(weights, shares)
    assert sorted(place for share in members for place in share) == list(range(len(weights)))
    assert [len(share) for share in members] == [size] * shares
    loads = [sum(weights[place] for place in share) for share in members]
    assert max(loads) - min(loads) <= max(weights)


def test_rows_are_chosen_by_their_policy_version(client, step):
    client.put({"n": [0, 1, 2, 3]}, global_step=step, policy_version=torch.tensor([3, 5, 4, 6]))
    assert numbers(client, client.get_meta(["n"], 2, step, "train", 0, min_version=5)) == [1, 3]
    with pytest.raises(TimeoutError, match="2 are of other policy versions"):
        client.get_meta(["n"], 1, step, "train", 0, min_version=5)
    assert numbers(client, client.get_meta(["n"], 1, step, "train", 0, max_version=3)) == [0]


async def test_a_users_sampler_sees_every_ready_row_and_is_asked_again_only_after_a_change(client, step):
    seen = []

    def longest_once_three(candidates, batch_size):
        seen.append([(each.group, each.policy_version, each.lengths["x"]) for each in candidates])
        return sorted(candidates, key=lambda each: -each.lengths["x"])[:batch_size] if len(candidates) > 2 else None

    client.put({"x": [torch.ones(2), torch.ones(9)], "n": [0, 1]}, global_step=step, group="a", policy_version=1)
    asking = asyncio.create_task(client.get_meta_async(["x"], 2, step, "train", sampler=longest_once_three))
    await until_async(lambda: seen and client.stats().waiting_consumers)
    client.put({"x": [torch.ones(5)], "n": [2]}, global_step=step)
    assert numbers(client, await asking) == [1, 2]
    assert seen == [[("a", 1, 2), ("a", 1, 9)], [("a", 1, 2), ("a", 1, 9), (None, step, 5)]]
    assert numbers(client, client.get_meta(["x"], 1, step, "train", 0)) == [0]


def test_a_users_sampler_that_loses_a_race_chooses_again_and_one_that_errs_takes_nothing(client, step):
    client.put({"n": [0, 1]}, global_step=step)
    with pytest.raises(ZeroDivisionError):
        client.get_meta(["n"], 1, step, "train", sampler=lambda rows, _: 1 / 0)
    with pytest.raises(store.StoreError, match="each once"):
        client.get_meta(["n"], 1, step, "train", sampler=lambda rows, _: [rows[0], rows[0]])
    with pytest.raises(TimeoutError, match="sampler chose no batch"):
        client.get_meta(["n"], 1, step, "train", 0.05, sampler=lambda rows, _: None)

    with pytest.raises(TimeoutError, match="sampler chose no batch"):  # though the step never stops changing
        client.get_meta(
            ["n"], 1, step, "train", 0.05, sampler=lambda *_: client.put({"m": [0]}, global_step=step) and None
        )

    def slow(candidates, _):
        if len(candidates) == 2:
            client.get_meta(["n"], 1, step, "train")
        return candidates[:1]

    assert numbers(client, client.get_meta(["n"], 1, step, "train", sampler=slow)) == [1]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_gives_each_row_once_and_can_clear_behind_it(server, client, step, workers):
    client.put({"n": list(range(22)), "x": [torch.ones(n) for n in range(22)]}, global_step=step)
    dataset = store.Dataset(server.address, ["n", "x"], 4, step, "train", timeout=0.1, clear=True)
    batches = list(DataLoader(dataset, batch_size=None, num_workers=workers))
    assert sorted(batch["n"] for batch in batches) == [list(range(22))[first : first + 4] for first in range(0, 22, 4)]
    assert all(batch["x"].offsets().diff().tolist() == batch["n"] for batch in batches)
    assert client.stats().rows == 0


def test_the_batch_that_a_loop_failed_on_is_delivered_again(server, client, step):
    client.put({"n": torch.arange(3)}, global_step=step)
    dataset = store.Dataset(server.address, ["n"], 1, step, "train", timeout=0.1)
    with pytest.raises(ZeroDivisionError):
        for batch in dataset:
            1 / (int(batch["n"]) - 1)
    until(lambda: not client.stats().leased_rows)
    assert [int(batch["n"]) for batch in dataset] == [1, 2]
