"""A project whose tasks wait at gates, for the tests of fleets and of Slurm jobs."""

import pytest

from tests import gated


@pytest.fixture
def gates(tmp_path):
    return tmp_path / "gates"


@pytest.fixture
def config(tmp_path, model_folder, gates):
    return gated.make(tmp_path / "project", model_folder, gates)
