import copy

import pytest
import torch

from tidemill.model.cpu import linear, processor
from tidemill.model.cpu.linear import choose_products, speed_up_linear_layers


@pytest.fixture(params=["without kernels", "Intel", "AMD", "bfloat16", "bfloat16 with AVX-512 BF16"])
def way(compiled, request, monkeypatch):
    dtype = torch.bfloat16 if "bfloat16" in request.param else torch.float32
    monkeypatch.setattr(linear, "_CONVERTED", 3000)
    with monkeypatch.context() as patch:
        patch.setattr(processor, "is_intel", lambda: request.param == "Intel")
        patch.setattr(processor, "has_avx512_bf16", lambda: "BF16" in request.param)
        return dtype, choose_products(dtype, with_kernels=request.param != "without kernels")


def layers(dtype, products, bias=True):
    """Ours and torch's, in whole numbers, so that their results are equal."""
    torch.manual_seed(0)
    theirs = torch.nn.Linear(24, 40, bias, dtype=dtype)
    for each in theirs.parameters():
        each.data.copy_(torch.randint(-1, 2, each.shape))
    speed_up_linear_layers(ours := copy.deepcopy(theirs), dtype, products)
    return ours, theirs


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(24,), (0, 24), (1, 24), (1, 300, 24), (3, 5, 24)])
def test_each_way_gives_the_plain_layer_s_result_and_sums_its_gradients(way, shape, bias):
    def results(layer):
        torch.manual_seed(1)
        strided = (torch.rand(shape[::-1]) < 0.1).to(way[0]).permute(*reversed(range(len(shape)))).requires_grad_()
        output = layer(strided)
        output.sum().backward(retain_graph=True)  # a sum's gradient is one value, broadcast
        output.backward((torch.rand(output.shape) < 0.1).to(way[0]))
        with torch.inference_mode():
            return output, strided.grad, [each.grad for each in layer.parameters()], layer(strided)

    torch.testing.assert_close(*map(results, layers(*way, bias)), atol=0, rtol=2**-7 if way[0].itemsize == 2 else 0)


def test_a_model_may_change_a_layer_s_output_in_place(way):
    layer, _ = layers(*way)
    layer(torch.ones(1, 4, 24, dtype=way[0])).mul_(2).sum().backward()
    assert (layer.weight.grad == 8).all()
