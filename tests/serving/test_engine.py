"""vLLM's scheduler, worker, compiler and sampler around the plugin."""

from pathlib import Path

from helpers import ROOT


def test_the_compiled_engine_generates_a_stock_models_tokens_after_a_reload(python, tmp_path):
    settings = {
        "TRITON_INTERPRET": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CACHE_ROOT": str(tmp_path),
    }
    script = Path(__file__).with_name("engine_checks.py")
    done = python(script, "llmcompressor-moe-w4a16-asym", path=[ROOT / "tests"], env=settings)
    assert done.stdout.count("gemmcore runs") == 1 and done.stdout.count("generated") == 2
