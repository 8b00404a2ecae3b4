import functools
import gc
import importlib
import os
import threading

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports it

from tailrace.comm import Coordinator
from tailrace.device import choose_device, is_cpu
from tailrace.kernels import build, varlen
from tests import families, tiny
from tests.kernels import flash
from tests.sealed import MARK

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the models are tiny, and tests run side by side

# A test that uses one of these, directly or through another fixture such as `run`, is left out of `make quick`.
# The first two start whole runs, and the rest start processes that each import torch.
SLOW_FIXTURES = {"launcher", "room", "spawn", "serve", "two", "old", "follow"}


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """tiny_model(family, seed, more_words, **config) -> the folder of such a model."""

    @functools.cache
    def save(family="llama", *args, **changes):
        module = families if family in families.CONFIGS else tiny
        return module.save(tmp_path_factory.mktemp("model"), family, *args, **changes)

    return save


@pytest.fixture(scope="session")
def address():
    """Of a coordinator."""
    with Coordinator() as coordinator:
        yield coordinator.address


@pytest.fixture(scope="session")
def need(request):
    """need(module) -> that module, for a test that also needs a network of its own."""

    def need(module):
        give_up = pytest.fail if request.config.getoption("--all-backends") else pytest.skip
        if not os.environ.get(MARK):
            give_up("this runs only under tests/sealed.py")
        try:
            return importlib.import_module(module)
        except ImportError as error:
            give_up(str(error))

    return need


@pytest.fixture(params=["cpu", pytest.param("auto", marks=pytest.mark.gpu, id="accelerator")])
def device(request):
    """The host, which proves the test itself, and then whatever accelerator there is."""
    return choose_device(request.param)


@pytest.fixture(params=["compiled", "torch"])
def kernels(request, monkeypatch):
    """Both ways to compute on the host. The second is also the way of an NPU."""
    if request.param == "torch":
        monkeypatch.setattr(build, "library", lambda: None)


@pytest.fixture(params=["compiled", "tiles", "varlen"])
def attention_path(request, monkeypatch):
    """Each way in which the trainer attends. The GPU's calls a stand-in for its kernel."""
    if request.param != "compiled":
        monkeypatch.setattr(build, "library", lambda: None)
    if request.param == "varlen":
        monkeypatch.setattr(varlen, "supports", lambda _, scores: scores.cap is None)
        flash.install(monkeypatch)


@pytest.fixture(scope="session")
def triton_device(request):
    """A GPU if there is one, and otherwise the host, under Triton's interpreter."""
    if not request.config.getoption("--all-backends"):
        pytest.importorskip("triton")
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        starts_python = "executable" in item.function.__code__.co_names  # as in sys.executable
        if starts_python or SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker("slow")
        if "triton_device" in item.fixturenames and torch.cuda.is_available():
            item.add_marker("gpu")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would go through all that torch and transformers have made


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and is_cpu(choose_device("auto")):
        pytest.skip("there is no accelerator")


def pytest_addoption(parser):
    parser.addoption("--all-backends", action="store_true", help="fail, not skip, what needs an extra or sealed.py")
    parser.addoption("--installed-from", choices=["wheel", "git"], help="follow each guide in a new environment")


@pytest.fixture(autouse=True)
def mooncake_has_closed():
    """A client that has lost its master holds the GIL for seconds as it closes, which would stall the next test."""
    yield
    for thread in threading.enumerate():
        if thread.name == "tailrace-queue-mooncake-close":
            thread.join(120)
