"""A user's loss over whole rollouts, as a weight for each token.

Its gradient is that of the sum of the log-probabilities, each weighted by the loss's slope there. So the loss is worked
out on log-probabilities from a pass with no gradient, and a second pass can go a micro-batch at a time.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tidemill.core.errors import InputError, UserCodeError
from tidemill.trainer.samples import PerToken

OwnLoss = Callable[[list[Any], list[Tensor]], Tensor | tuple[Tensor, Mapping[str, Any]]]


def check_signature(function: OwnLoss) -> None:
    try:
        inspect.signature(function).bind(None, None)
    except ValueError:  # it is built in, and has none
        pass
    except TypeError:
        raise InputError(
            "loss must be a function of two arguments, as loss(experiences, logprobs). "
            'One that takes a batch of tokens goes in Policy(..., train={"loss": function}).'
        ) from None


def weights_of(
    function: OwnLoss, experiences: list[Any], logprobs: list[Tensor]
) -> tuple[list[PerToken], dict[str, float]]:
    """The weights under which cross-entropy has this loss's gradient, and the loss's value and metrics."""
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [each.clone().requires_grad_() for each in logprobs]
        loss, metrics = _checked(function(list(experiences), [each.clone() for each in leaves]))
        if loss.requires_grad:
            loss.backward()  # which reaches the user's own parameters too
    if all(each.grad is None for each in leaves):
        raise UserCodeError("loss returned a value with no gradient. Work it out from its argument logprobs.")
    weights = [(torch.zeros_like(each) if each.grad is None else -each.grad).numpy() for each in leaves]
    return weights, metrics | {"loss": loss.item()}


def _checked(result: Any) -> tuple[Tensor, dict[str, float]]:
    loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not (isinstance(loss, Tensor) and loss.numel() == 1):
        what = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"{loss!r:.80}"
        raise UserCodeError(f"loss returned {what}. It must return a tensor of one number, perhaps with a dict.")
    try:
        return loss, {name: float(x.detach() if isinstance(x, Tensor) else x) for name, x in metrics.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise UserCodeError(f"loss returned the metrics {metrics!r:.80}. They must be a dict of numbers.") from None
