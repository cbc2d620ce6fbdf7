import gc
import inspect
import os
import re

import pytest
import torch

from tests.cuda.races import collect_races, take_races
from tests.pool import Pools, Ranks
from tests.startup import sitecustomize  # noqa: F401  It speeds up this process too.

# Every simulated stream in the suite, in launched jobs too, runs under the race checker.
os.environ.setdefault("HVTRAIN_CHECK_STREAMS", "1")
torch.set_num_threads(1)
collect_races()
_pools = Pools()


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the long test matrices")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--exhaustive"):
        config.hook.pytest_deselected(items=[i for i in items if "exhaustive" in i.keywords])
        items[:] = [item for item in items if "exhaustive" not in item.keywords]
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # or each full collection would walk through all of torch and transformers


@pytest.fixture(autouse=True)
def no_race_on_the_cuda_stand_in():
    yield
    assert take_races() == []


@pytest.fixture(scope="session")
def pool():
    """`pool(launcher, ranks, env=None)` is the `Pool` of that description."""
    return _pools


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Sends a test that `on_pool` has marked to the ranks."""
    if not isinstance(pyfuncitem.funcargs.get("job"), Ranks):
        return None
    names = inspect.signature(pyfuncitem.function).parameters
    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    limit = pyfuncitem.get_closest_marker("timeout")
    _pools.run_test(pyfuncitem.function, arguments, limit.args[0] if limit else None)
    return True


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """Gives all the tests of one pool to one worker, so that its ranks start only once."""
    from xdist.scheduler import LoadFileScheduling

    class ByPoolOrFile(LoadFileScheduling):
        def _split_scope(self, nodeid):
            if found := re.search(r"\b(mpi|gloo|torchrun)-(\d+)x(\d+)\b", nodeid):
                launcher, replicas, stages = found.groups()
                return f"{launcher}-{int(replicas) * int(stages)}"
            return super()._split_scope(nodeid)

    return ByPoolOrFile(config, log) if config.getoption("dist") == "loadfile" else None


def pytest_sessionfinish():
    _pools.close()
