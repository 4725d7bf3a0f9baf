import math

import pytest
import torch
from safetensors.torch import save_file

from tidemill.run.folder import durable


def test_a_write_that_fails_leaves_the_old_folder_and_nothing_else(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/weights").write_text("old")
    with pytest.raises(OSError, match="full"), durable.atomic_write(tmp_path / "model") as partial:
        partial.mkdir()
        (partial / "weights").write_text("half")
        raise OSError("the disk is full")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    assert (tmp_path / "model/weights").read_text() == "old"


def test_whoever_may_read_a_models_config_may_read_its_weights(tmp_path):
    with durable.atomic_write(tmp_path / "model") as partial:
        partial.mkdir()
        (partial / "config.json").write_text("{}")
        save_file({"weight": torch.zeros(1)}, partial / "model.safetensors")
    config, weights = sorted((tmp_path / "model").iterdir())
    assert weights.stat().st_mode == config.stat().st_mode


def test_a_journal_is_strict_json_and_survives_a_torn_last_line(tmp_path):
    journal = durable.JsonLines(tmp_path / "metrics.jsonl")
    journal.append([{"loss": math.nan}, {"loss": 1.0}])
    journal.truncate(journal.size - 3)
    assert journal.read() == [{"loss": None}]
