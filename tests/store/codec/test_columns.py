import datetime

import numpy as np
import pytest
import torch
from hypothesis import given
from tensordict import TensorDict

from tests.store.tensordicts import assert_same, ragged_axis, tensordicts
from tidemill.store import StoreError
from tidemill.store.codec import torch_internals
from tidemill.store.codec.columns import from_cells, to_cells, to_tensordict


def copied(name, column):
    cells = to_cells(name, column)
    return cells._replace(values=cells.values.copy())


def there_and_back(column, nested=False):
    return from_cells({"x": copied("x", column)}, nested=nested)["x"]


def jagged(*rows):
    return torch.nested.nested_tensor([torch.tensor(row) for row in rows], layout=torch.jagged)


@given(tensordicts())
def test_any_tensordict_comes_back_equal(sent):
    assert_same(to_tensordict({name: copied(name, column) for name, column in sent.items()}, len(sent)), sent)


def test_a_jagged_view_gives_only_its_own_rows():
    values = torch.arange(10)
    inner = torch.nested.nested_tensor_from_jagged(values, torch.tensor([2, 3, 6]))
    gapped = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 5, 10]), torch.tensor([1, 2]))
    assert [row.tolist() for row in there_and_back(inner)] == [[2], [3, 4, 5]]
    assert [row.tolist() for row in there_and_back(gapped)] == [[0], [5, 6]]


def test_what_people_have_at_hand_is_taken_too():
    assert there_and_back(np.arange(4, dtype=">i4")[::-1]).tolist() == [3, 2, 1, 0]
    assert there_and_back(np.array(["a", "bc"])) == ["a", "bc"]
    assert [row.tolist() for row in there_and_back([np.ones(1), np.zeros(2)])] == [[1], [0, 0]]
    assert there_and_back([np.float32(0.5), {"a": (1, np.int64(2))}]) == [0.5, {"a": [1, 2]}]
    assert there_and_back([torch.tensor(1), torch.tensor(2)]).tolist() == [1, 2]
    assert there_and_back(torch.ones(2, requires_grad=True) * 3).tolist() == [3, 3]
    assert there_and_back(TensorDict({"x": "same"}, [2]).get("x")) == ["same", "same"]


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    "column, reason",
    [
        ("text", "a tensor or a list"),
        (torch.tensor(1), "single number"),
        ([object()], "object"),
        ([{1, 2}], "set"),
        ([datetime.date.min], "date"),
        ([{(1, 2): 3}], "keys"),
        ([2**70], "int"),
        (["\ud800"], "surrogate"),
        ([nested(10_000)], "nested more than 100"),
        ([torch.ones(1), None], "Tensor"),
        ([torch.ones(1), torch.ones(1, dtype=torch.int8)], "dtype"),
        (torch.eye(2).to_sparse(), "sparse"),
        (torch.ones([1] * 20), "axes"),
        (TensorDict({"a": torch.ones(2)}, [2]), "flatten_keys"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_would_not_come_back_equal_is_refused_by_name(column, reason):
    with pytest.raises(StoreError, match=f'"x".*{reason}'):
        to_cells("x", column)


def test_fields_of_equal_lengths_can_be_multiplied_and_pad_to_the_longest():
    sent = {"a": jagged([1.0, 2.0], [3.0]), "b": jagged([2.0, 2.0], [5.0])}
    got = to_tensordict({name: copied(name, column) for name, column in sent.items()}, 2)
    assert got["a"].to_padded_tensor(0).tolist() == [[1, 2], [3, 0]]
    assert (got["a"] * got["b"]).values().tolist() == [2, 4, 15]


def test_the_fast_paths_are_taken_with_these_releases(monkeypatch):
    column = torch.nested.nested_tensor_from_jagged(torch.ones(3, 5), torch.tensor([0, 1, 5]), jagged_dim=2)
    monkeypatch.delattr(torch.nested, "nested_tensor_from_jagged")
    monkeypatch.setattr(type(column), "values", None)
    monkeypatch.setattr(TensorDict, "__init__", None)
    assert ragged_axis(to_tensordict({"x": to_cells("x", column)}, 2).get("x")) == 2


def test_the_public_fallbacks_give_the_same(monkeypatch):
    column = torch.nested.nested_tensor_from_jagged(torch.rand(3, 5), torch.tensor([0, 1, 5]), jagged_dim=2)

    def refuse(*_, **__):
        raise TypeError

    monkeypatch.setattr(torch_internals, "vars", lambda _: {}, raising=False)
    monkeypatch.setattr(torch_internals, "_length_marker", refuse)
    parts = torch_internals.split_jagged(column)
    back = torch_internals.make_jagged(parts, [1, 4])
    monkeypatch.undo()
    assert_same(TensorDict({"x": back}, [2]), TensorDict({"x": column}, [2]))
