import pytest
import torch

from tests import tiny
from tidemill.model.config import ModelConfig
from tidemill.model.language_model import LanguageModel, blank_module, load_model
from tidemill.model.weights import Buckets, write_bucket


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_blank_model_becomes_a_copy_bucket_by_bucket(tmp_path, device, dtype, is_tied):
    folder = tiny.save(tmp_path, tie_word_embeddings=is_tied)
    source = load_model(folder, ModelConfig(name="tiny", device=device, dtype=dtype)).module
    buckets, copy = Buckets(source, bucket_bytes=10_001), blank_module(folder, torch.device(device))
    sent = [buckets.read(index) for index in range(len(buckets))]
    for bucket in sent:
        write_bucket(copy, bucket)

    assert LanguageModel(copy, getattr(torch, dtype)).plain_reason is None
    tokens = torch.arange(1, 20, device=device)[None]
    source.set_attn_implementation("eager"), copy.set_attn_implementation("eager")
    assert torch.equal(copy(tokens).logits, source(tokens).logits)
    weight_bytes = sum(parameter.nbytes for parameter in source.parameters())
    sizes = [sum(piece.data.nbytes for piece in bucket) for bucket in sent]
    assert len(sent) > 3 and max(sizes) <= 10_001 and sum(sizes) == weight_bytes
