import os
import subprocess
import sys

import pytest
import torch
from helpers import ROOT
from hypothesis import settings

import gemmcore
from gemmcore._base import plugins

HAS_GPU = torch.cuda.is_available() and not torch.version.hip and torch.cuda.get_device_capability() >= (8, 0)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")

# The tests neither trust nor fill the user's own kernel cache, and see none of the user's settings.
os.environ["GEMMCORE_CACHE_DIR"] = os.environ.get(
    "GEMMCORE_TEST_CACHE_DIR", str(ROOT / ".pytest_cache/kernels")
)
for setting in ("GEMMCORE_DISABLE", "GEMMCORE_TUNING"):
    os.environ.pop(setting, None)


def pytest_addoption(parser):
    parser.addoption("--large", action="store_true", help="also the tests that need gigabytes")
    parser.addoption("--stress", type=int, metavar="COUNT", help="so many random specs, in place of a few")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("large") and not config.getoption("large"):
            item.add_marker(pytest.mark.skip(reason="runs only with --large"))
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU, so it proves nothing here"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param, 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture(autouse=True)
def fresh_registry():
    yield
    plugins.reset()


@pytest.fixture
def quick_timing(monkeypatch):
    monkeypatch.setattr("gemmcore.bench.timing.MAX_COPIES", 2)


@pytest.fixture
def add_kernels():
    """Registers a plugin that offers these kernels."""

    def add(*kernels):
        class Plugin:
            @gemmcore.hookimpl
            def gemmcore_kernels(self):
                return kernels

        plugin = Plugin()
        gemmcore.register(plugin)
        return plugin

    return add


@pytest.fixture(scope="session")
def python():
    """Runs this interpreter in a new process, with the checkout and `path` importable."""

    def run(*arguments, path=(), checkout=True, env=None, check=True, **options):
        inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        entries = [*map(str, path), *([str(ROOT)] if checkout else []), *filter(None, inherited)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(entries)} | (env or {})
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=600, **options
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command in this process, and returns its exit status and everything that it printed."""
    from gemmcore.cli import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gemmcore", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capsys.readouterr()
        return int(stop.value.code or 0), printed.out + printed.err

    return run
