"""Multi-step decoding: a burst samples several tokens for each request, and the host waits only after the last.

An iteration samples a token for every row and puts it through the model. All that it reads and writes is in tensors
that keep their shape and address, so it can be a CUDA graph. A row goes on past its completion's end, and the engine
drops those tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tidemill.core.errors import RunError, first_line
from tidemill.engine.batcher import SlotReservation
from tidemill.engine.kv_cache import KVCache
from tidemill.engine.request import Request
from tidemill.engine.sampling import SamplingTensors, draw_noise, sample_on_device, sampling_tensors
from tidemill.engine.state_cache import PADDING_STATE
from tidemill.model.attention.layout import PathTable, padded_paths
from tidemill.model.language_model import LanguageModel
from tidemill.model.recurrent.segments import Steps

# A graph is kept until it has this many times the rows that are needed.
_MAX_PADDING_FACTOR = 4
_MIN_GRAPH_WIDTH = 256


@dataclass(frozen=True)
class _BurstState:
    table: Tensor  # [rows, width]: each row's path, and then any slot that has been filled
    lengths: Tensor  # [rows, 1]: the paths' lengths
    reserved: Tensor  # [iterations, rows]
    noise: Tensor  # [iterations, rows, 2, blocks]
    iteration: Tensor  # [1]
    tokens: Tensor  # [iterations, rows]
    logprobs: Tensor  # [iterations, rows]
    sampling: SamplingTensors
    recurrent: Tensor  # [2, rows]: the stored states that the next iteration reads and writes

    def inputs(self) -> list[Tensor]:
        return [
            self.table,
            self.lengths,
            self.reserved,
            self.noise,
            self.iteration,
            self.sampling.values,
            self.recurrent,
        ]


@dataclass(frozen=True)
class _CapturedGraph:
    state: _BurstState
    cache_size: tuple[int, int]
    replay: Callable[[], None]


class BurstSampler:
    def __init__(
        self, model: LanguageModel, cache: KVCache, context_length: int, burst_tokens: int, as_graph: bool
    ) -> None:
        self._model, self._cache, self._context_length = model, cache, context_length
        self._burst_tokens, self._as_graph = burst_tokens, as_graph
        self._graph: _CapturedGraph | None = None

    def run(self, reservation: SlotReservation) -> tuple[list[list[int]], list[list[float]]]:
        """Fill the reserved slots. Returns each request's tokens and their log-probabilities."""
        requests, reserved = list(reservation.slots), np.array([*reservation.slots.values()])
        rows, count = reserved.shape
        last_state = max((target for _, target in reservation.states), default=-1)
        self._cache.grow_to(max(int(reserved.max()), reservation.padding_slot) + 1, last_state + 1)
        width = max(len(request.path) for request in requests) + count
        if self._as_graph:
            state = self._run_as_graph(reservation, width, count)
        else:
            state = self._initial_state(reservation, rows, width)
            for _ in range(count):
                self._iterate(state)
        return state.tokens[:count, :rows].T.tolist(), state.logprobs[:count, :rows].T.tolist()

    def _run_as_graph(self, reservation: SlotReservation, width: int, count: int) -> _BurstState:
        graph, self._graph = self._graph, None
        if graph and self._fits(graph, list(reservation.slots), width):
            fresh = self._initial_state(reservation, *graph.state.table.shape)
            for own, value in zip(graph.state.inputs(), fresh.inputs(), strict=True):
                own.copy_(value)
            graph.replay()
        else:
            del graph  # so that its memory is free for the next one
            rows = _next_power_of_two(len(reservation.slots))
            state = self._initial_state(reservation, rows, _next_power_of_two(max(width, _MIN_GRAPH_WIDTH)))
            graph = _CapturedGraph(state, self._cache_size, run_and_capture(lambda: self._iterate(state)))
        for _ in range(count - 1):
            graph.replay()
        self._graph = graph
        return graph.state

    @property
    def _cache_size(self) -> tuple[int, int]:
        return self._cache.size, self._cache.state_count

    def _fits(self, graph: _CapturedGraph, requests: Sequence[Request], width: int) -> bool:
        (rows, its_width), captured = graph.state.table.shape, graph.state.sampling
        wanted = sampling_tensors(requests, self._model.vocab_size, torch.device("cpu"))
        return (
            graph.cache_size == self._cache_size
            and len(requests) <= rows < len(requests) * _MAX_PADDING_FACTOR
            and width <= its_width
            and captured.has_greedy >= wanted.has_greedy
            and captured.has_filter >= wanted.has_filter
        )

    def _initial_state(self, reservation: SlotReservation, rows: int, width: int) -> _BurstState:
        """Padding rows start as copies of the first request, and write only to the padding slot and state."""
        requests, vocab_size, device = list(reservation.slots), self._model.vocab_size, self._model.device
        padded = requests + requests[:1] * (rows - len(requests))
        slots = torch.tensor([*reservation.slots.values()]).T
        drawn = draw_noise(requests, len(slots), vocab_size)
        reserved = torch.full((self._burst_tokens, rows), reservation.padding_slot)
        noise = torch.ones(self._burst_tokens, rows, *drawn.shape[2:])
        reserved[: len(slots), : len(requests)], noise[: len(slots), : len(requests)] = slots, drawn
        states = reservation.states + [(PADDING_STATE, PADDING_STATE)] * (rows - len(reservation.states))
        return _BurstState(
            table=padded_paths([request.path for request in padded], width).to(device),
            lengths=torch.tensor([[len(request.path)] for request in padded], device=device),
            reserved=reserved.to(device),
            noise=noise.to(device),
            iteration=torch.zeros(1, dtype=torch.long, device=device),
            tokens=torch.zeros(reserved.shape, dtype=torch.long, device=device),
            logprobs=torch.zeros(reserved.shape, device=device),
            sampling=sampling_tensors(padded, vocab_size, device),
            recurrent=torch.tensor([*zip(*states, strict=True)], device=device),
        )

    def _iterate(self, state: _BurstState) -> None:
        logits = self._cache.logits(state.table.gather(1, state.lengths - 1)[:, 0])
        noise = state.noise.index_select(0, state.iteration)[0]
        tokens, logprobs = sample_on_device(logits, state.sampling, noise, may_sync=False)
        state.tokens.index_copy_(0, state.iteration, tokens[None])
        state.logprobs.index_copy_(0, state.iteration, logprobs[None])
        state.table.scatter_(1, state.lengths, state.reserved.index_select(0, state.iteration).T)
        layout = PathTable(state.table, state.lengths, self._context_length, self._model.has_kernels)
        if self._model.state_shapes:
            sources, targets = state.recurrent
            self._cache.compute(tokens, layout, Steps(sources, targets))
            sources.copy_(targets)
        else:
            self._cache.compute(tokens, layout)
        state.lengths.add_(1)
        state.iteration.add_(1)


def run_and_capture(function: Callable[[], None]) -> Callable[[], None]:
    """Run `function` once and capture it as a CUDA graph. Returns the graph's replay, which does the same again.

    The function may only launch work on tensors that keep their address: a replay runs none of its Python.
    """
    graph, stream, usual = torch.cuda.CUDAGraph(), torch.cuda.Stream(), torch.cuda.current_stream()
    stream.wait_stream(usual)
    with torch.cuda.stream(stream):  # libraries set themselves up for each stream, which can't be captured
        function()
    usual.wait_stream(stream)
    try:
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            function()  # recorded, and not run
    except RuntimeError as error:
        raise RunError(f"This model can't be captured. Set engine.cuda_graphs = false. {first_line(error)}") from error
    return graph.replay


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
