"""The CUDA kernel of a decode step, against attention over copies of the cache."""

import pytest
import torch

from tidemill.model.attention.decoding import decode_attention
from tidemill.model.attention.layout import PathTable

CASES = [
    {},
    {"heads": 14, "dim": 64, "window": 700},
    {"heads": 2, "dim": 256, "cap": 3.0, "window": 1},
    {"heads": 2, "dim": 192, "value_dim": 128},
    {"dim": 8, "has_sinks": True},
    {"lengths": (1, 9), "has_sinks": True},
]


def assert_as_gathered(
    device, dtype, lengths=(1, 70, 1100), heads=8, dim=128, value_dim=None, window=None, cap=None, has_sinks=False
):
    from tidemill.model.attention.paged import paged_attention

    torch.manual_seed(0)
    shapes = (len(lengths), heads, dim), (2000, 2, dim), (2000, 2, value_dim or dim)
    states, sinks = [torch.randn(shape).to(dtype) for shape in shapes], torch.randn(heads) if has_sinks else None
    table, columns = torch.randint(2000, (len(lengths), max(lengths) + 3)), torch.tensor(lengths)[:, None] - 1
    options = window, dim**-0.5, cap
    expected = decode_attention(
        PathTable(table, columns, 4096, False), *map(torch.Tensor.float, states), *options, sinks
    )
    moved = [each.to(device) for each in (*states, table, columns)]
    found = paged_attention(*moved, *options, sinks if sinks is None else sinks.to(device))
    torch.testing.assert_close(found.float().cpu(), expected, rtol=0, atol=1e-5 if dtype == torch.float32 else 0.02)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_kernel_gives_the_attention_of_the_gathered_keys(case, dtype):
    assert_as_gathered("cuda", dtype, **case)
