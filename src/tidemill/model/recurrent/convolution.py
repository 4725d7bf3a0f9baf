"""A short causal convolution over a packed batch. Its state is the last inputs, [taps - 1, channels]."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tidemill.model.attention.spans import Indices
from tidemill.model.recurrent.segments import NONE, Recurrence, Segments, Steps


class _Spread(NamedTuple):
    """The segments in a row, each after the inputs that precede it. Those are rows, or else follow the rows."""

    sources: Tensor
    """The stored states that follow the rows."""
    inputs: Tensor
    outputs: Tensor
    """Each row's place among `inputs`."""
    last: Tensor
    """[targets, taps - 1]"""


def convolve(
    recurrence: Recurrence, function: Callable[..., Tensor], inputs: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """`inputs` and the result are [rows, channels], and `weight` is [channels, taps]. `function` is transformers'."""
    (layout, store, _), (channels, taps) = recurrence, weight.shape
    stored = store((taps - 1, channels)) if store else None
    if isinstance(layout, Steps):
        assert stored is not None
        window = torch.cat([stored.index_select(0, layout.sources), inputs[:, None]], dim=1)
        stored.index_copy_(0, layout.targets, window[:, 1:])
        output = (window * weight.T).sum(1)
        return (output if bias is None else output + bias).to(inputs.dtype)

    spread = layout.plan(_spread, taps - 1)
    if stored is None:
        known = torch.cat([inputs, inputs.new_zeros(len(spread.sources) * (taps - 1), channels)])
    else:
        known = torch.cat([inputs, stored.index_select(0, spread.sources).flatten(0, 1).to(inputs.dtype)])
        stored.index_copy_(0, layout.targets, known[spread.last].float())
    output = function(known.index_select(0, spread.inputs)[None].mT, weight, bias)
    return output.squeeze(0).T.index_select(0, spread.outputs)


def _spread(layout: Segments, reach: int) -> _Spread:
    sources: dict[int, int] = {}
    pieces: list[Indices] = []
    outputs, place = [], 0
    for segment in layout.all:
        if segment.parent == NONE:
            before = layout.rows + reach * sources.setdefault(segment.source, len(sources)) + np.arange(reach)
        else:
            before = pieces[segment.parent][layout.all[segment.parent].length :]
        pieces.append(np.concatenate([before, segment.start + np.arange(segment.length)]))
        outputs.append(place + reach + np.arange(segment.length))
        place += reach + segment.length
    last = [piece[each.length :] for piece, each in zip(pieces, layout.all, strict=True) if each.target != NONE]
    indexes = [*sources], np.concatenate(pieces), np.concatenate(outputs), np.reshape(last, (len(last), reach))
    return _Spread(*map(layout.tensor, indexes))
