"""It imports no torch, since the process that hands tests to the workers would wait for that first."""

import gc
import os
import signal
from contextlib import ExitStack

import pytest
from hypothesis import settings

from tests.forking import fork_server
from tests.hub import REAL_MODEL
from tests.waiting import unavailable
from tidemill.cluster.runtime.private import private_ray
from tidemill.core.errors import InputError
from tidemill.model.source import find_model

pytest_plugins = ["tests.isolation", "tests.baseline"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Tiny models gain nothing from a second thread, and lose much when Ray's processes want the same cores.
os.environ["OMP_NUM_THREADS"] = "1"
# A script's background job ignores Ctrl-C, which several tests press.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The garbage collector would walk all of torch and transformers, while they are imported and ever after."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """The modules that end the shared Ray go first, so that it seldom starts again. They are also the longest."""
    ending = {each.path for each in items if "no_ray" in each.fixturenames or each.get_closest_marker("isolated")}
    items.sort(key=lambda item: item.path not in ending)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return request.param


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    from tests import tiny

    return tiny.save_usual(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def forking():
    with fork_server() as environment:
        yield environment


@pytest.fixture(scope="session")
def shared_ray():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module")
def ray_settings():
    """A module that gives some must ask for `no_ray`."""
    return {}


@pytest.fixture(scope="module")
def ray_cluster(forking, shared_ray, ray_settings):
    """One Ray serves module after module, until one asks for `no_ray`. Its workers come from the fork server."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (forking | ray_settings).items():
            patch.setenv(name, value)
        shared_ray.enter_context(private_ray())


@pytest.fixture(scope="module")
def no_ray(shared_ray):
    """For a module that starts a Ray of its own, or counts on there being none. Its `ray_cluster` is its own too."""
    shared_ray.close()
    yield
    shared_ray.close()


@pytest.fixture(scope="session")
def real_model():
    try:
        return find_model(REAL_MODEL, weights=True)
    except InputError as error:
        unavailable(f"the model can't be downloaded: {error}")
