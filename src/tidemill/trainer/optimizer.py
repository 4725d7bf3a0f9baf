"""AdamW on float32 master weights, whatever dtype the model computes in, and its state on disk.

An update of 1e-6 vanishes when added to a bfloat16 weight. So under bfloat16, gradients are summed and applied in
float32, and the model gets the rounded result.
"""

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from tidemill.model.language_model import LanguageModel
from tidemill.model.loading.architecture import text_only_names
from tidemill.model.loading.placing import CPU, placeholder
from tidemill.trainer import checkpoint
from tidemill.trainer.config import TrainerConfig
from tidemill.trainer.ranks.rank import Rank

Gradient = dict[Tensor, Tensor]
"""By the tensor that it accumulates on."""


class Optimizer:
    def __init__(self, model: LanguageModel, config: TrainerConfig, rank: Rank) -> None:
        self._max_grad_norm = config.max_grad_norm
        self._model, self._rank = model, rank
        self.weights: dict[str, Tensor] = {}
        """This rank's rows of the master weights, by name."""
        self._first_rows: dict[str, int] = {}
        self._writer: checkpoint.ShardWriter | None = None
        self._rounded: list[tuple[Tensor, Tensor]] = []
        self._accumulators: dict[Tensor, Tensor] = {}
        """By master weight, the tensor that its gradient accumulates on. It is another only if that is offloaded."""
        for name, parameter in trained_parameters(model).items():
            weight = accumulator = rank.master_weight(name, parameter)
            if config.offload and not model.is_sharded:  # FSDP has its own
                weight = model.full_precision[name] = weight.detach().to(CPU, copy=weight is parameter)
                accumulator = placeholder(weight, model.device, torch.float32)
            self.weights[name], self._accumulators[weight] = weight, accumulator
            self._first_rows[name] = rank.first_row(parameter)
            if name in model.full_precision:
                self._rounded.append((parameter, weight))
                parameter.register_post_accumulate_grad_hook(partial(_move_gradient, accumulator))
        self._adam = torch.optim.AdamW(
            [
                {"params": [w for w in self.weights.values() if w.ndim >= 2], "weight_decay": config.weight_decay},
                {"params": [w for w in self.weights.values() if w.ndim < 2], "weight_decay": 0.0},
            ],
            betas=(config.adam_beta1, config.adam_beta2),
            fused=True,
        )

    def reserve(self) -> None:
        """Allocate Adam's state now, so that a run that is too large for the memory fails in step 1."""
        for weight in self.weights.values():
            if weight not in self._adam.state:
                moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                self._adam.state[weight] = {"step": weight.new_zeros(())} | moments

    def step(self, learning_rate: float) -> float:
        """Apply and clear the gradient, and return its norm before clipping. One that isn't finite is not applied."""
        weights = [each for each in self._accumulators.values() if each.grad is not None]
        norm = float(total := self.gradient_norm())
        if math.isfinite(norm):
            if 0 < self._max_grad_norm < norm:
                torch.nn.utils.clip_grads_with_norm_(weights, self._max_grad_norm, total)
            self.until_read()
            for group in self._adam.param_groups:
                group["lr"] = learning_rate
            self._adam.step()
            self._step_offloaded()
            self._round()
        for weight in weights:
            weight.grad = None
        return norm

    def take_gradient(self) -> Gradient:
        """Remove what has accumulated since the last step."""
        taken = {each: each.grad for each in self._accumulators.values() if each.grad is not None}
        for each in taken:
            each.grad = None
        return taken

    def add_gradient(self, gradient: Gradient) -> None:
        """Takes over its tensors."""
        for each, values in gradient.items():
            each.grad = values if each.grad is None else each.grad.add_(values)

    def tensors(self) -> Iterator[Tensor]:
        """All that it holds between two steps."""
        yield from self.weights.values()
        for state in self._adam.state.values():
            yield from state.values()

    @torch.no_grad()
    def weight_size(self) -> float:
        """The root mean square of all ranks' weights. Adam's state needs no such check, since its gradients had one."""
        weights = list(self.weights.values())
        squares, count = _squared_norm(weights), sum(each.numel() for each in weights)
        squares, total = self._rank.all_reduce(torch.stack([squares, squares.new_tensor(count)]))
        return float((squares / total).sqrt())

    def gradient_norm(self) -> Tensor:
        gradients = [each.grad for each in self._accumulators.values() if each.grad is not None]
        return self._rank.all_reduce(_squared_norm(gradients)).sqrt()

    def begin_save(self, folder: Path) -> Future[checkpoint.Checksums]:
        """Passes can go on meanwhile, and the next `step` waits. The result comes once the files are on the disk."""
        self.until_read()
        state = {
            f"{name}/{key}": value
            for name, weight in self.weights.items()
            for key, value in self._adam.state.get(weight, {}).items()
        }
        files = {checkpoint.WEIGHTS: self.weights, checkpoint.OPTIMIZER: state}
        self._writer = checkpoint.ShardWriter(folder, files, self._rank.index, self._rank.world_size)
        return self._writer.on_disk

    def until_read(self, *, only_weights: bool = False) -> None:
        """Wait until a save has no more need of the weights and the state, which may then change or move."""
        if self._writer:
            self._writer.until_read(checkpoint.WEIGHTS, *([] if only_weights else [checkpoint.OPTIMIZER]))

    def load(self, folder: Path) -> None:
        with checkpoint.opened(folder, checkpoint.WEIGHTS) as saved:
            names = {its: name for name, its in saved_names(self._model.module, self.weights, saved).items()}
            for saved_name, name in names.items():
                saved.read(saved_name, self.weights[name], self._first_rows[name])
        self._round()
        with checkpoint.opened(folder, checkpoint.OPTIMIZER) as saved:
            for entry in saved.names():
                saved_name, _, key = entry.rpartition("/")
                if saved_name not in names:
                    continue
                weight = self.weights[name := names[saved_name]]
                blank = weight.new_empty(() if saved.is_scalar(entry) else weight.shape)
                self._adam.state[weight][key] = saved.read(entry, blank, self._first_rows[name])

    def _step_offloaded(self) -> None:
        """A weight at a time, so that the host holds one gradient."""
        for weight, accumulator in self._accumulators.items():
            if accumulator is not weight and accumulator.grad is not None:
                weight.grad = accumulator.grad.to(weight.device)
                self._adam.step()
                weight.grad = None

    @torch.no_grad()
    def _round(self) -> None:
        for parameter, weight in self._rounded:
            parameter.copy_(weight)


def trained_parameters(model: LanguageModel) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in model.module.named_parameters() if parameter.requires_grad}


def read_weights(folder: Path, model: LanguageModel) -> None:
    """Read a checkpoint's weights a tensor at a time, so that no second copy of the model is held."""
    with checkpoint.opened(folder, checkpoint.WEIGHTS) as saved:
        for name, saved_name in saved_names(model.module, trained_parameters(model), saved).items():
            saved.read(saved_name, model.module.get_parameter(name))


def saved_names(module: nn.Module, names: Iterable[str], saved: checkpoint.ShardReader) -> dict[str, str]:
    """What a checkpoint calls each of these weights.

    Earlier releases trained a vision model's text-only class if it had one. They also saved weights that text gives no
    gradient, such as a tower's.
    """
    present = set(saved.names())
    return {name: name if name in present else earlier for name, earlier in text_only_names(module, names).items()}


def _squared_norm(gradients: list[Tensor]) -> Tensor:
    if gradients and gradients[0].is_cpu:  # there torch's norm is half as fast, and wrong in the fourth digit
        return torch.stack([each.ravel() @ each.ravel() for each in gradients]).sum()
    return torch.nn.utils.get_total_norm(gradients).square()  # in a few launches


def _move_gradient(weight: Tensor, parameter: Tensor) -> None:
    assert parameter.grad is not None
    weight.grad = parameter.grad.float() if weight.grad is None else weight.grad.add_(parameter.grad)
    parameter.grad = None
