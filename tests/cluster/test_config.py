import pytest

from tidemill import TidemillError
from tidemill.cluster.config import FleetConfig


def test_a_drain_must_fit_in_the_wall_time():
    assert [FleetConfig(walltime=each).drain_seconds() for each in (None, 2, "4:00:00")] == [120, 30, 120]
    tight = [{"walltime": 1}, {"walltime": 2, "drain_s": 60}, {"walltime": 5, "drain_s": 240}]
    assert [FleetConfig(**each).drain_seconds() for each in tight] == [15, 60, 240]
    for options in ({"walltime": 2, "drain_s": 90}, {"walltime": "4h"}):
        with pytest.raises(TidemillError, match=r"fleet\.walltime"):
            FleetConfig(**options).drain_seconds()
