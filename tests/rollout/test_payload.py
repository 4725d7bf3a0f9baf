import sys
from types import ModuleType

import torch
from hypothesis import given
from hypothesis import strategies as st

from tidemill.rollout.payload import CodePacker, pack, unpack, unpack_code

DTYPES = [torch.bool, torch.uint8, torch.int32, torch.int64, torch.half, torch.bfloat16, torch.float32, torch.cfloat]


@given(st.sampled_from(DTYPES), st.lists(st.integers(0, 4), max_size=3), st.booleans(), st.booleans())
def test_any_tensor_comes_back_equal_and_writable(dtype, shape, transposed, has_gradient):
    tensor = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 9).to(dtype)
    tensor = tensor.permute(list(reversed(range(len(shape))))) if transposed else tensor
    tensor.requires_grad_(has_gradient and dtype.is_floating_point)
    first, (second,) = unpack(pack([tensor, (tensor,)]))
    assert first is second and first.requires_grad == tensor.requires_grad
    torch.testing.assert_close(first, tensor, atol=0, rtol=0)
    assert not first.detach().zero_().any()


def test_a_slice_travels_without_the_rest_of_its_storage():
    assert len(pack(torch.zeros(10**5)[:4])[0]) < 200


def test_a_script_s_class_is_packed_again_only_when_something_has_a_new_value(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", script := ModuleType("__main__"))
    exec("WORD = 'old'\nclass Cell:\n    def say(self): return WORD", vars(script))
    packer = CodePacker()
    first = packer(script.Cell)
    assert packer(script.Cell) is first
    script.WORD = "new"
    second = packer(script.Cell)
    script.Cell.is_async = True
    assert packer(script.Cell) != second
    assert [unpack_code(payload)().say() for payload in (first, second)] == ["old", "new"]
