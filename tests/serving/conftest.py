"""The plugin in vLLM's official wheel, on a CPU. `make test-vllm` sets up an environment that has it."""

import importlib.util
import os

import pytest
from helpers import ROOT

if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["test_*.py"]
else:
    os.environ |= {
        "VLLM_TARGET_DEVICE": "cpu",
        "CUDA_VISIBLE_DEVICES": "",  # only then does vLLM accept a Triton that finds no GPU
        "VLLM_CACHE_ROOT": str(ROOT / ".pytest_cache/vllm"),
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_LOOPBACK_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
    }


@pytest.fixture(scope="session")
def one_rank(tmp_path_factory):
    import served

    with served.ranks(0, 1, tmp_path_factory.mktemp("ranks") / "store"):
        yield


@pytest.fixture
def log(caplog):
    """What the plugin logs. vLLM's loggers do not reach the root."""
    from gemmcore.integrations.vllm.startup import logger

    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
