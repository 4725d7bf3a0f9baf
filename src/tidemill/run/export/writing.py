"""Writing a run's weights as a whole model or as an adapter, on the CPU and a layer at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from shutil import copyfile
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor, nn

from tidemill.core.errors import InputError, first_line
from tidemill.model.adapter import add_adapter
from tidemill.model.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tidemill.model.loading.architecture import text_model
from tidemill.model.loading.pretrained import outline_of
from tidemill.model.loading.saving import Change, rewrite_model
from tidemill.model.source import Pretrained, find_adapter, find_pretrained
from tidemill.model.text import Tokenizer
from tidemill.run.export.rounding import Rounding
from tidemill.run.folder import durable
from tidemill.run.folder.weights import RunWeights
from tidemill.run.monitor.display import Display
from tidemill.trainer import checkpoint
from tidemill.trainer.optimizer import saved_names


def write_model(weights: RunWeights, folder: Path, rounding: Rounding, display: Display) -> Tokenizer:
    source, module = _source(weights, display)
    total, done = sum(each.numel() for each in module.parameters()), 0

    def count(weight: Tensor) -> None:
        nonlocal done
        done += weight.numel()
        display.count(min(100, 100 * done // total), 100, "percent written")

    adapter, is_whole = source.adapter, not weights.lora.rank
    if weights.lora.rank:
        _write_checkpoint_s_adapter(weights, module, adapter := durable.scratch_in(folder))
    with _reading(weights.checkpoint, module) if weights.checkpoint and is_whole else nullcontext() as change:
        rewrite_model(module, source.folder, adapter, folder, rounding.dtype, change, rounding.of(module, count))
    durable.remove_partials(folder)
    return _write_tokenizer(source, folder)


def write_adapter(weights: RunWeights, folder: Path, display: Display) -> Tokenizer:
    if weights.checkpoint:
        source, module = _source(weights, display)
        _write_checkpoint_s_adapter(weights, module, folder)
    else:
        saved = find_adapter(str(weights.path / "adapter")) or weights.path
        for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
            copyfile(saved / name, folder / name)
        source = find_pretrained(weights.model_name, weights=False)
    return _write_tokenizer(source, folder)


def _write_tokenizer(source: Pretrained, folder: Path) -> Tokenizer:
    (tokenizer := Tokenizer(source.folder, None, source.adapter)).save(folder)
    return tokenizer


def _source(weights: RunWeights, display: Display) -> tuple[Pretrained, Any]:
    transformers.logging.disable_progress_bar()
    display.doing("reading the model")
    source = find_pretrained(weights.model_name, weights=True)
    return source, outline_of(source.folder)


def _write_checkpoint_s_adapter(weights: RunWeights, module: Any, folder: Path) -> None:
    assert weights.checkpoint
    adapter = add_adapter(module, weights.lora)
    assert adapter
    trained = {name: each for name, each in module.named_parameters() if each.requires_grad}
    with _reading(weights.checkpoint, module) as read:
        for name, parameter in trained.items():
            read(name, parameter)
    adapter.save(folder, trained, weights.model_name)


@contextmanager
def _reading(folder: Path, module: Any) -> Iterator[Change]:
    """Yields what gives a parameter the checkpoint's values. Those outside the text model, as of a tower, stay."""
    prefixes = tuple(text_model(module))
    trained = [
        name for name, each in module.named_parameters() if name.startswith(prefixes) and each.is_floating_point()
    ]
    with ExitStack() as stack:
        with _as_damaged(folder):
            saved = stack.enter_context(checkpoint.opened(folder, checkpoint.WEIGHTS))
        names = saved_names(module, trained, saved)

        def read(name: str, parameter: nn.Parameter) -> None:
            if name in names:
                with _as_damaged(folder):
                    parameter.data = saved.read(names[name], torch.empty(parameter.shape))

        yield read


@contextmanager
def _as_damaged(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, RuntimeError) as error:
        raise InputError(f"{folder} can't be loaded: {first_line(error)}. Export another checkpoint.") from None
