import pytest
import ray

from tests.rollout.scripted import Dummy


@pytest.fixture(scope="module")
def model(ray_cluster):
    return ray.remote(num_cpus=0)(Dummy).remote()
