import pytest
import torch

from tests import tiny
from tests.waiting import unavailable
from tidemill.model.cpu.experts import speed_up_experts
from tidemill.model.cpu.self_check import why_no_kernels


def experts_of(dtype=torch.float32):
    if reason := why_no_kernels(dtype):
        unavailable(reason)
    return tiny.module("qwen3_moe", num_experts=7, moe_intermediate_size=24).to(dtype).model.layers[0].mlp.experts


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [1, 5, 64])
@torch.no_grad()
def test_a_decode_step_s_experts_give_what_transformers_does(rows, dtype):
    layer = experts_of(dtype)
    weights, chosen = torch.rand(rows, 7).topk(3)
    arguments = torch.randn(rows, 32).to(dtype), chosen, weights.to(dtype)
    expected = layer(*arguments)
    assert speed_up_experts(layer, dtype) is None
    assert "forward" in vars(layer)
    assert (layer(*arguments) - expected).norm() < (1e-5 if dtype == torch.float32 else 0.02) * expected.norm()


def test_experts_that_do_more_keep_their_own_forward(monkeypatch):
    layer = experts_of()
    own = type(layer).forward
    monkeypatch.setattr(type(layer), "forward", lambda *arguments: 2 * own(*arguments))
    assert speed_up_experts(layer, torch.float32) == "it gives other results than the model's own experts"
    assert "forward" not in vars(layer)
