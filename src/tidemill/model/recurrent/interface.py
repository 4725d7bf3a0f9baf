"""Recurrent layers over a packed batch, through transformers' own classes.

Such a layer works on each token alone, except in the few functions that transformers has kernels replace: a causal
convolution and a scan. It has no registry for those, as it has for attention, so a `_Switch` takes each one's name in
the model's module. Outside a packed pass that only chooses between the function's GPU kernel and its torch code.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from tidemill.model.cpu import recurrence as cpu
from tidemill.model.recurrent.convolution import convolve
from tidemill.model.recurrent.rules import EPSILON, DeltaRule, Mamba2Rule, MambaRule, Tokens
from tidemill.model.recurrent.scan import scan
from tidemill.model.recurrent.segments import Recurrence

_RECURRENCE: ContextVar[Recurrence | None] = ContextVar("recurrence", default=None)


class _Call(NamedTuple):
    recurrence: Recurrence
    function: Callable[..., Any]
    is_fused: bool


def has_known_functions(module: nn.Module) -> bool:
    return bool(_functions(module))


def missing_packages(module: nn.Module) -> list[str]:
    """Those that have GPU kernels for the module's recurrent layers, by the names that they are imported by."""
    return sorted(filter(lambda each: not _is_installed(each), {_PACKED[name][1] for _, name in _functions(module)}))


def install_switches(module: nn.Module) -> None:
    for namespace, name in _functions(module):
        if not isinstance(namespace[name], _Switch):
            namespace[name] = _Switch(namespace[name], *_PACKED[name])


@contextmanager
def packed_pass(recurrence: Recurrence | None) -> Iterator[None]:
    """Within the block, recurrent layers follow `recurrence`. To compute one again later, copy the `contextvars`."""
    token = _RECURRENCE.set(recurrence)
    try:
        yield
    finally:
        _RECURRENCE.reset(token)


def _functions(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    namespaces = [vars(sys.modules[name]) for name in {type(each).__module__ for each in module.modules()}]
    return [(namespace, name) for namespace in namespaces for name in _PACKED if name in namespace]


class _Switch:
    def __init__(self, own: Any, packed: Callable[..., Any], package: str) -> None:
        self._own, self._packed, self._package = own, packed, package
        if isinstance(own, nn.Module):  # as the `kernels` package wraps it
            own = inspect.getclosurevars(type(own).forward).nonlocals.get("func", own)
        self._in_torch = inspect.unwrap(own)

    def __call__(self, first: Tensor, *args: Any, **kwargs: Any) -> Any:
        may_fuse = _may_fuse(first)
        if (recurrence := _RECURRENCE.get()) is None:
            # The torch code would ignore these, where transformers' wrapper keeps sequences apart or refuses.
            has_boundaries = any(kwargs.get(name) is not None for name in ("cu_seqlens", "seq_idx"))
            return (self._own if may_fuse or has_boundaries else self._in_torch)(first, *args, **kwargs)
        is_fused = may_fuse and _is_installed(self._package)
        call = _Call(recurrence, self._own if is_fused else self._in_torch, is_fused)
        return self._packed(call, first, *args, **kwargs)


def _may_fuse(input: Tensor) -> bool:
    """Some of the GPU kernels refuse float32, and the others round it, which would fail a probe."""
    return input.is_cuda and input.dtype != torch.float32


@cache
def _is_installed(package: str) -> bool:
    return find_spec(package) is not None


def _convolution(
    call: _Call,
    inputs: Tensor,  # [1, channels, rows], as is the result
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    _require(dilation == 1, "a dilated convolution")
    layout, store, uses_kernel = call.recurrence
    if uses_kernel:
        has_silu = activation in ("silu", "swish")
        output = cpu.convolve(layout, store, inputs.squeeze(0).T, weight, bias, has_silu)
        activation = None if has_silu else activation
    else:
        output = convolve(call.recurrence, call.function, inputs.squeeze(0).T, weight, bias)
    return (_activation(activation)(output) if activation else output)[None].mT


def _delta_rule(
    call: _Call, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    _require(options.get("use_qk_l2norm_in_kernel"), "a delta rule whose keys have any length")
    tokens = Tokens(*(each.squeeze(0) for each in (query, key, value, beta, g)))
    layout, store, uses_kernel = call.recurrence
    if uses_kernel:
        return cpu.scan(layout, store, tokens, epsilon=EPSILON)[None], None
    return scan(call.recurrence, DeltaRule(call.function, call.is_fused), tokens)[None], None


def _mamba2(
    call: _Call,
    value: Tensor,  # [1, rows, heads, width], as is the result
    time_step: Tensor,
    slope: Tensor,
    key: Tensor,
    query: Tensor,
    chunk_size: int,
    D: Tensor,
    dt_bias: Tensor,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
    **options: Any,
) -> Tensor:
    _require(options.get("dt_softplus") and options.get("z") is None, "another kind of state-space scan")
    rate = F.softplus(time_step.float() + dt_bias).clamp(*dt_limit)
    tokens = Tokens(*(each.squeeze(0) for each in (query, key, value, rate, rate * slope)))
    layout, store, uses_kernel = call.recurrence
    if uses_kernel:
        output = cpu.scan(layout, store, tokens)
    else:
        output = scan(call.recurrence, Mamba2Rule(call.function, call.is_fused, slope, chunk_size), tokens)
    return output[None].addcmul(value, D[:, None])


def _mamba(
    call: _Call,
    value: Tensor,  # [1, channels, rows], as is the result
    time_step: Tensor,
    slope: Tensor,
    key: Tensor,
    query: Tensor,
    D: Tensor,
    z: Tensor,
    delta_bias: Tensor | None,
    **options: Any,
) -> Tensor:
    _require(options.get("delta_softplus"), "another kind of state-space scan")
    rate = F.softplus(time_step.float() if delta_bias is None else time_step + delta_bias.float()[:, None])
    tokens = Tokens(*(each.permute(2, 0, 1) for each in (query, key, value, rate, rate)))
    layout, store, uses_kernel = call.recurrence
    if uses_kernel:
        output = cpu.scan(layout, store, tokens, slope=slope.T)
    else:
        output = scan(call.recurrence, MambaRule(call.function, call.is_fused, slope.T), tokens)
    return (output.permute(1, 2, 0).addcmul(value, D[:, None]) * F.silu(z)).to(value.dtype)


@cache
def _activation(name: str) -> Callable[[Tensor], Tensor]:
    return ACT2FN[name]


def _require(condition: object, what: str) -> None:
    if not condition:
        raise NotImplementedError(f"it has {what}")


# What stands in for each of transformers' functions, and the package that has a GPU kernel for it.
_PACKED: dict[str, tuple[Callable[..., Any], str]] = {
    "causal_conv1d_fn": (_convolution, "causal_conv1d"),
    "torch_chunk_gated_delta_rule": (_delta_rule, "fla"),
    "chunk_kimi_delta_attention": (_delta_rule, "fla"),
    "mamba2_chunk_scan": (_mamba2, "mamba_ssm"),
    "mamba_selective_scan": (_mamba, "mamba_ssm"),
}
