"""Logits apart from the rest of a model's forward pass, so that they can be made for a few tokens at a time."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tidemill.model.loading.probes import probe_tokens

# The first shows the scale alone, and the last the soft cap alone.
_OUTPUTS = [2**-20, -40.0, -3.0, 0.5, 9.0, 70.0, 2**20]


@dataclass(frozen=True)
class OutputLayer:
    """A model's output layer, and how its forward pass scales and soft-caps the result."""

    module: Any
    scale: float = 1.0
    cap: float | None = None

    def inputs(self, tokens: Tensor) -> Tensor:
        """What the layer gets in the model's own pass over one sequence, [tokens, width]."""
        return self._run(tokens)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        """In float32, [rows, vocabulary]."""
        head = self.module.get_output_embeddings()
        return self._finished(head(hidden.to(head.weight.dtype)).float())

    def _finished(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits

    def _run(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's inputs, and the logits of the first token alone."""
        seen: list[Tensor] = []

        def cut(_: Any, inputs: tuple[Tensor, ...]) -> Tensor:
            seen.extend(inputs)
            return inputs[0][:, :1]

        with self.module.get_output_embeddings().register_forward_pre_hook(cut):
            logits = self.module(input_ids=tokens[None], use_cache=False).logits
        ((hidden,),) = seen
        return hidden, logits


@torch.no_grad()
def find_output_layer(module: Any) -> OutputLayer | None:
    """Has the layer give known values, to see what becomes of them. None if that is not a scale and a soft cap."""
    given: list[Tensor] = []

    def replace(_: Any, __: Any, output: Tensor) -> Tensor:
        values = torch.tensor(_OUTPUTS, device=output.device)
        given.append(values[torch.arange(output.shape[-1], device=output.device) % len(values)].view(1, 1, -1))
        return given[-1].clone()

    try:
        with module.get_output_embeddings().register_forward_hook(replace):
            hidden, logits = OutputLayer(module)._run(tokens := probe_tokens(module))
        scale, largest = float(logits[0, 0, 0]) / _OUTPUTS[0], float(logits[0, 0, len(_OUTPUTS) - 1])
    except torch.OutOfMemoryError:
        raise
    except Exception:  # any architecture may come here, and fail in its own way
        return None
    found = OutputLayer(module, 1.0 if abs(scale - 1) < 1e-6 else scale, largest if largest < scale * 2**19 else None)
    expected = found._finished(given[0])
    is_same = expected.shape == logits.shape and torch.allclose(expected, logits.float(), rtol=1e-5, atol=0)
    return found if is_same and hidden.shape[:-1] == tokens.shape else None
