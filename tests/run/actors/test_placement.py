from types import SimpleNamespace

import pytest

from tidemill import TidemillError
from tidemill.run.actors.placement import place_actors
from tidemill.run.config.file import load_config

CONFIG = {"model": {"name": "any"}, "data": {"train": "any"}, "reward": {"name": "number"}}
IDS = ["a" * 52 + "ffff", "b" * 52 + "ffff"]


def places(*overrides, gpus):
    """The node and the GPUs of each rank, engine and other model."""
    nodes = [SimpleNamespace(id=i, available={"GPU": n}, total={"GPU": n}) for i, n in zip(IDS, gpus, strict=False)]
    layout = place_actors(load_config(CONFIG, overrides), "cuda", 8, nodes[0], nodes)
    eachs = [layout.ranks, layout.engines, layout.auxiliary.values()]
    return [[(IDS.index(each.strategy.node_id), each.gpus) for each in each] for each in eachs]


def test_ranks_fill_the_first_node_and_a_server_s_gpus_are_on_one():
    options = ["train.ranks=3", "engine.kind=vllm", "engine.gpus=2"]
    assert places(*options, "engine.replicas=2", gpus=[4, 4]) == [[(0, 1)] * 3, [(1, 2)] * 2, []]
    with pytest.raises(TidemillError, match="need 9 GPUs, 2 of them on one node"):
        places(*options, "engine.replicas=3", gpus=[4, 4])


def test_colocated_servers_take_no_gpu_and_each_has_ranks_of_one_node():
    options = ["train.ranks=4", "engine.kind=vllm", "engine.colocate=true", "engine.gpus=2", "engine.replicas=2"]
    nodes = [SimpleNamespace(id=each, available={"GPU": 2}, total={"GPU": 2}) for each in IDS]
    layout = place_actors(load_config(CONFIG, options), "cuda", 8, nodes[0], nodes)
    assert [(each.gpus, list(each.ranks)) for each in layout.engines] == [(0, [0, 1]), (0, [2, 3])]
    with pytest.raises(TidemillError, match="ranks 2 to 3, which are on several nodes"):
        places(*options, gpus=[3, 1])
    with pytest.raises(TidemillError, match="4 needs as many GPUs"):
        places(*options, gpus=[3])


def test_a_teacher_has_a_free_gpu_or_else_shares_the_trainer_s():
    options = ["train.algorithm=distill", "teacher.name=big", "auxiliary.judge.name=other", "workflow.name=own"]
    assert places(*options, gpus=[2]) == [[(0, 0.5)], [], [(0, 1), (0, 0.5)]]
    assert places(*options, "teacher.device=cpu", gpus=[2]) == [[(0, 1)], [], [(0, 0), (0, 1)]]
