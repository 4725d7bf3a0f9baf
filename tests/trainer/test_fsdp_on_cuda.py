"""FSDP over NCCL with a lone rank, which is all that one GPU allows."""

import pytest
import torch
import torch.distributed as dist

from tests import architectures, sweep
from tidemill.model.config import LoraConfig, ModelConfig
from tidemill.model.language_model import load_model
from tidemill.model.loading.placing import Shard
from tidemill.model.loading.saving import save_module
from tidemill.trainer.config import TrainerConfig
from tidemill.trainer.ranks.fsdp import FsdpRank, join_process_group
from tidemill.trainer.trainer import Trainer

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]


@pytest.fixture
def lone_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    join_process_group(tmp_path / "rendezvous", 0, 1, torch.device("cuda"))
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("name", "rank", "offload"),
    [("qwen3", 0, False), ("qwen3", 0, True), ("qwen3_moe", 4, False), ("qwen3_5", 4, True), ("gpt_oss", 0, False)],
)
def test_a_sharded_rank_trains_as_a_whole_one_does(lone_rank, name, rank, offload, tmp_path):
    base = architectures.save(tmp_path / "base", name)
    config, options = (
        ModelConfig(name=str(base), lora=LoraConfig(rank=rank)),
        {"algorithm": "sft", "kl_coefficient": 0.1},
    )
    model = load_model(base, config, Shard(0, 1), offloads=offload)
    sharded = Trainer(model, TrainerConfig(**options, offload=offload), FsdpRank(model, offloads=offload))
    whole = Trainer(load_model(base, config), TrainerConfig(**options))
    assert (model.plain_reason is None) == (whole._model.plain_reason is None) == (name in architectures.FAST)
    before = sweep.sampled(whole._model)
    for trainer in (sharded, whole):
        sweep.step(trainer, before, 1e-3 if rank else 1e-4)
        trainer.offload()
        trainer.onload()
    after = sweep.sampled(whole._model)
    assert sharded.logprob_gap(after)["logprob_gap"] < 0.05 < sharded.logprob_gap(before)["logprob_gap"]
    if not rank:
        save_module(model.module, tmp_path / "saved", model.dtype, sharded.checkpoint_weights())
        assert sweep.gap(sweep.plain(tmp_path / "saved"), after) < 0.15
