import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tidemill.store import wire
from tidemill.store.columns import from_cells, to_cells

DTYPES = st.sampled_from([torch.bool, torch.uint8, torch.int32, torch.int64, torch.bfloat16, torch.float64])
SHAPES = st.lists(st.integers(1, 3), max_size=2)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


def there_and_back(column):
    field, cells = to_cells("x", column)
    frames = [bytes(frame) for frame in wire.join_cells(cells)]
    return from_cells(field, wire.split_cells(frames, 1, len(cells))[0])


def tensor(shape, dtype):
    """Not contiguous."""
    return torch.randint(5, [*shape, 2], generator=torch.Generator().manual_seed(0)).to(dtype)[..., 0]


@given(st.integers(1, 4), st.lists(st.integers(0, 3), max_size=2), DTYPES)
def test_a_dense_field_comes_back_equal(rows, shape, dtype):
    column = tensor([rows, *shape], dtype)
    torch.testing.assert_close(there_and_back(column), column, rtol=0, atol=0)


@given(st.lists(st.integers(0, 4), min_size=1, max_size=4), SHAPES, DTYPES)
def test_a_ragged_field_comes_back_equal(lengths, shape, dtype):
    column = [tensor([length, *shape], dtype) for length in lengths]
    torch.testing.assert_close(there_and_back(column), column, rtol=0, atol=0)


@given(st.lists(VALUES, min_size=1, max_size=4))
def test_plain_values_come_back_equal(column):
    assert there_and_back(column) == column


@pytest.mark.parametrize("column", ["text", [object()], [torch.ones(1), torch.ones(1, dtype=torch.int8)]])
def test_what_cannot_be_stored_is_refused_by_name(column):
    with pytest.raises(wire.StoreError, match='"x"'):
        to_cells("x", column)
