"""Giving trained weights the types that the base model stores its own in, and measuring what that loses."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tidemill.core.errors import InputError
from tidemill.model.files import CONFIG, has_weights, read_json
from tidemill.model.loading.placing import dtype_of
from tidemill.model.loading.reading import stored_tensors
from tidemill.model.loading.saving import NamedWeights

_FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_BY_NAME = {str(dtype).removeprefix("torch."): dtype for dtype in _FLOATS.values()}


class Rounding:
    """`base` may lack its weights. With `wanted`, it may be None, and that type takes the place of the base's."""

    def __init__(self, base: Path | None, wanted: str | None) -> None:
        stored = stored_tensors(base) if base and has_weights(base) else {}
        self._original = {name: each for name, each in stored.items() if each.get_dtype() in _FLOATS}
        types = {name: _FLOATS[each.get_dtype()] for name, each in self._original.items()}
        commonest = next((dtype for dtype, _ in Counter(types.values()).most_common(1)), torch.float32)
        config = read_json(base / CONFIG) if base else {}
        stated = (
            each.get(key) for each in (config, config.get("text_config") or {}) for key in ("dtype", "torch_dtype")
        )
        self.dtype = _BY_NAME.get(str(wanted or next(filter(None, stated), None)), commonest)
        self._types = {} if wanted else types
        self._error = self._change = 0.0  # sums of squares

    @property
    def relative_error(self) -> float | None:
        """The norm of what rounding has changed, over that of what training had. None without the base's weights."""
        return math.sqrt(self._error / self._change) if self._change else None

    def of(self, module: Any, on_weight: Callable[[Tensor], None]) -> Callable[[NamedWeights], NamedWeights]:
        """For the module's weights, by their names in its files."""

        def rounded(weights: NamedWeights) -> Iterator[tuple[str, Tensor]]:
            for name, weight in weights:
                on_weight(weight)
                dtype = self._types.get(name) or dtype_of(module, name, weight, self.dtype)
                yield name, self._rounded(name, weight, dtype) if weight.is_floating_point() else weight

        return rounded

    def _rounded(self, name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
        result = weight.to(dtype)
        if not result.isfinite().all():
            fix = "Give --dtype float32." if weight.isfinite().all() else "Export an earlier checkpoint."
            raise InputError(f"{name} is not finite in {dtype}. {fix}")
        if name in self._original and (original := self._original[name][...]).shape == weight.shape:
            self._error += float(torch.dist(result.float(), weight)) ** 2
            self._change += float(torch.dist(original.float(), weight)) ** 2
        return result
