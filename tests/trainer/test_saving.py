"""A checkpoint is written from the live tensors while passes go on, and diverged weights are recognised."""

import math
import threading
import zlib

import numpy as np
import pytest
import torch

from tests import tiny
from tests.trainer.test_options import fresh
from tidemill.model.language_model import LanguageModel
from tidemill.trainer import checkpoint
from tidemill.trainer.config import TrainerConfig
from tidemill.trainer.packing import TokenSequence
from tidemill.trainer.trainer import Trainer
from tidemill.trainer.updates import plan_updates

PROBE = TokenSequence(np.arange(3, 12), np.arange(1, 9), 1.0)


def trainer(**options):
    return Trainer(LanguageModel(tiny.module(), torch.float32), TrainerConfig(**options))


def step(trainer, rate=0.01):
    return trainer.step(samples := fresh(), plan_updates(samples, trainer._config, 1), rate)


@pytest.mark.parametrize("kl", [0, 0.1])
def test_passes_run_during_a_save_and_what_would_change_its_tensors_waits(tmp_path, monkeypatch, kl):
    def write(*arguments, write=checkpoint.write_shard):
        assert is_waited_for[arguments[1]].wait(60)
        return write(*arguments)

    def until_read(writer, *stems, wait=checkpoint.ShardWriter.until_read):
        has_gradients.append(any(each.grad is not None for each in saving.optimizer.weights.values()))
        for stem in stems:
            is_waited_for[stem].set()
        wait(writer, *stems)

    is_waited_for, has_gradients = {"weights": threading.Event(), "optimizer": threading.Event()}, []
    step(saving := trainer(kl_coefficient=kl))
    before = [each.clone() for each in saving.optimizer.tensors()]
    monkeypatch.setattr(checkpoint, "write_shard", write)
    monkeypatch.setattr(checkpoint, "_PIECE_VALUES", 100)
    monkeypatch.setattr(checkpoint.ShardWriter, "until_read", until_read)
    on_disk = saving.optimizer.begin_save(tmp_path)
    step(saving)
    assert has_gradients == ([False, True] if kl else [True])
    assert on_disk.result() == {
        file.name: (file.stat().st_size, zlib.crc32(file.read_bytes())) for file in tmp_path.iterdir()
    }
    (loaded := trainer()).optimizer.reserve()
    loaded.optimizer.load(tmp_path)
    torch.testing.assert_close(list(loaded.optimizer.tensors()), before, rtol=0, atol=0)


def test_a_failed_save_holds_no_step_up(tmp_path):
    on_disk = (saving := trainer()).optimizer.begin_save(tmp_path / "gone")
    assert step(saving)["updates"] == 1 and isinstance(on_disk.exception(), FileNotFoundError)


@pytest.mark.parametrize(("rate", "has_diverged"), [(0.01, False), (1e4, True), (1e30, True), (1e39, True)])
def test_weights_that_have_blown_up_are_found_and_the_check_leaves_no_gradient(rate, has_diverged):
    step(checked := trainer(), rate)
    assert (checked.find_divergence(PROBE, is_thorough=True) is not None) == has_diverged
    assert not checked.optimizer.take_gradient()


def test_weights_of_a_usual_size_that_give_no_finite_gradient_are_found_by_the_probe():
    (checked := trainer())._model.module.model.norm.register_forward_hook(lambda *given: given[2] * math.inf)
    assert checked.find_divergence(PROBE) is None
    assert 0 < checked.find_divergence(PROBE, is_thorough=True) < 1
