import pytest
import ray

from tidemill import store


@pytest.mark.slow
def test_a_store_outlives_another_on_the_same_private_ray_which_ends_with_the_last(no_ray):
    first = store.serve()
    with store.serve() as second, store.connect(second.address) as client:
        first.close()
        assert len(client.put({"n": [1]}, global_step=0)) == 1
    assert not ray.is_initialized()
