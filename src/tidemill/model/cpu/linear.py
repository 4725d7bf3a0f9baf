"""Linear layers that send each product to whatever is fastest for its number of rows, its type and the processor.

torch's BLAS library is slow for the few rows of a decode step, which therefore go through our own kernel. Without that,
they go through `weight @ x.T`, which is up to twice as fast as the equal `x @ weight.T`. That library is tuned for
Intel's processors, and uses AVX-512 only there, so on others our kernel takes the larger products too. torch multiplies
bfloat16 with AMX or AVX-512 BF16. On a processor with neither, converting to float32 is far faster.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tidemill.model.cpu import kernels, processor

_CONVERTED = 2**25  # the most values of a factor, or of a result, that are in float32 at once


class Products(NamedTuple):
    thin: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    """As `kernels.thin_product`."""
    large: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    """As `kernels.product`."""
    thin_rows: int = 64
    """The most rows for `thin`."""


def choose_products(dtype: torch.dtype, *, with_kernels: bool) -> Products:
    if not with_kernels:
        return Products(_thin_through_torch, _through_torch)
    if processor.is_intel() if dtype == torch.float32 else processor.has_avx512_bf16():
        return Products(kernels.thin_product, _through_torch)
    return Products(kernels.thin_product, kernels.product if dtype == torch.float32 else _in_float32, thin_rows=256)


def speed_up_linear_layers(module: nn.Module, dtype: torch.dtype, products: Products) -> None:
    for layer in module.modules():
        if type(layer) is nn.Linear:
            layer.forward = partial(_forward, layer, dtype, products)  # type: ignore[method-assign]


def _through_torch(left: Tensor, right: Tensor, total: Tensor | None) -> Tensor:
    return left @ right if total is None else total.addmm_(left, right)


def _in_float32(left: Tensor, right: Tensor, total: Tensor | None) -> Tensor:
    """Some columns at a time, so that no copy of a large weight is whole."""
    output = left.new_empty(len(left), right.shape[1]) if total is None else total
    exact, columns = left.float(), max(1, _CONVERTED // max(1, *left.shape))
    for part, factor in zip(output.split(columns, 1), right.split(columns, 1), strict=True):
        (part.copy_ if total is None else part.add_)(exact @ factor.float())
    return output


def _thin_through_torch(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output = (weight @ input.flatten(0, -2).T).T.contiguous().view(*input.shape[:-1], len(weight))
    return output if bias is None else output.add_(bias)


def _forward(layer: nn.Linear, dtype: torch.dtype, products: Products, input: Tensor) -> Tensor:
    weight = layer.weight
    if input.dtype is not dtype or weight.dtype is not dtype or input.ndim < 2:
        return nn.Linear.forward(layer, input)
    return (_Linear.apply if torch.is_grad_enabled() else _linear)(products, input, weight, layer.bias)


def _linear(products: Products, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if input.numel() <= products.thin_rows * input.shape[-1]:
        return products.thin(input, weight, bias)
    output = products.large(input.flatten(0, -2), weight.T, None).view(*input.shape[:-1], len(weight))
    return output if bias is None else output.add_(bias)


class _Linear(torch.autograd.Function):
    """If the weight has a gradient from an earlier micro-batch, the product itself adds to that.

    Unlike torch's, a new gradient is not a view, so a tied embedding's is added to it without a copy.
    """

    @staticmethod
    def forward(context: Any, products: Products, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(input if weight.requires_grad else None, weight)
        context.products, context.parameter = products, weight if weight.is_leaf else None
        return _linear(products, input, weight, bias).detach()  # not a view either, so a model may change it in place

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (input, weight), needs, multiply = context.saved_tensors, context.needs_input_grad, context.products.large
        rows, of_input, of_weight = gradient.flatten(0, -2), None, None
        if needs[1]:
            of_input = multiply(rows, weight, None).view(*gradient.shape[:-1], weight.shape[1])
        if needs[2]:
            total = getattr(context.parameter, "grad", None)
            if total is not None and not total.is_sparse and total.is_contiguous():
                multiply(rows.T, input.flatten(0, -2), total)
            else:
                of_weight = multiply(rows.T, input.flatten(0, -2), None)
        return None, of_input, of_weight, rows.sum(0) if needs[3] else None
