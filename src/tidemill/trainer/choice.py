"""The algorithm that a config names, with a user's own advantage and loss, whose results are checked."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tidemill.core.errors import InputError, UserCodeError, shown
from tidemill.core.user_code import load_object, user_traceback
from tidemill.trainer.algorithms import ALGORITHMS, Algorithm
from tidemill.trainer.config import TrainerConfig
from tidemill.trainer.losses import TokenBatch


def choose_algorithm(config: TrainerConfig) -> Algorithm:
    algorithm = ALGORITHMS[config.algorithm]
    if config.advantage is not None:
        algorithm = replace(algorithm, advantages=partial(_advantages, _load("advantage", config.advantage, "rewards")))
    if config.loss is not None:
        algorithm = replace(algorithm, token_losses=partial(_losses, _load("loss", config.loss, "batch")))
    return algorithm


def _load(key: str, reference: str | Callable[..., Any], argument: str) -> Callable[[Any], Any]:
    if isinstance(reference, str) and ":" not in reference:
        raise InputError(f'train.{key} is for your own, as "file.py:function". Built-in ones go in train.algorithm.')
    function = load_object(reference) if isinstance(reference, str) else reference
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        raise InputError(f"train.{key} must be a function of one argument, as {key}({argument}).") from None

    def call(value: Any) -> Any:
        try:
            return function(value)
        except (Exception, SystemExit) as error:
            raise UserCodeError(f"train.{key} has failed:\n{user_traceback(error)}") from None

    return call


def _advantages(function: Callable[[Any], Any], rewards: Sequence[float]) -> list[float]:
    result = function(list(rewards))
    try:
        advantages = [float(each) for each in result]
    except (TypeError, ValueError, OverflowError):
        advantages = []
    if len(advantages) != len(rewards) or not all(map(math.isfinite, advantages)):
        raise UserCodeError(
            f"train.advantage returned {shown(result, 200)} for {shown(list(rewards), 200)}. "
            "It must return a finite number for each reward, within a float's range."
        )
    return advantages


def _losses(function: Callable[[Any], Any], batch: TokenBatch) -> Any:
    from torch import Tensor

    result = function(batch)
    if not (isinstance(result, Tensor) and result.shape == batch.logprobs.shape):
        what = f"a tensor of shape {list(result.shape)}" if isinstance(result, Tensor) else shown(result)
        raise UserCodeError(
            f"train.loss returned {what}. It must return a loss for each of the {len(batch.logprobs)} tokens, "
            "which Tidemill then averages."
        )
    if not result.requires_grad:
        raise UserCodeError("train.loss returned losses with no gradient. Work them out from batch.logprobs.")
    return result
