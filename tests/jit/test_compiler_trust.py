"""Cache entries and trust go by the compiler that made the code, for any backend that uses `cache.Code`."""

import pytest
from helpers import cpu_kernel, integers, multiply

import gemmcore
from gemmcore import GemmSpec, GemmWarning, Target, Verified
from gemmcore._base import plugins
from gemmcore._selection import trust
from gemmcore.jit import ahead, cache

SPEC = GemmSpec(integers(4, 64), integers(6, 64))
VERIFIED, OTHER, FAULTY = "cc 13.0", "cc 13.5", "cc 12.8"


class Machine:
    compiler = VERIFIED
    log = ()


def build(problem, target):
    def compile():
        Machine.log.append(f"compile with {Machine.compiler}")
        return Machine.compiler.encode()

    code = cache.Code("the source", Machine.compiler, compile)
    if (jobs := ahead.jobs.get()) is not None:
        jobs[code] = code
        return ahead.no_launch
    maker = (code.cached() or code()).decode()

    def launch(spec, out):
        Machine.log.append(f"{'run' if len(spec.b) == 6 else 'check'} {maker}")
        multiply(spec, out)
        out += maker == FAULTY

    return launch


KERNEL = cpu_kernel(
    build=build,
    options={
        "verified": (Verified("cpu", "hardware", toolchain=VERIFIED),),
        "check_available": lambda: Machine.compiler,
        "precompiles": True,
    },
)


@pytest.fixture
def process(tmp_path, monkeypatch, add_kernels):
    """Forgets all that is not on disk, and returns what one call then does."""
    monkeypatch.setenv("GEMMCORE_CACHE_DIR", str(tmp_path))

    def run(compiler, precompile=False):
        Machine.compiler, Machine.log = compiler, []
        plugins.reset()
        cache._compilers.cache_clear()
        cache._maker.cache_clear()
        add_kernels(KERNEL)
        if not precompile:
            assert gemmcore.run(SPEC).equal((SPEC.a.float() @ SPEC.b.float().T).bfloat16())
            return Machine.log
        with ahead.collecting() as jobs:
            build(SPEC.problem, Target.preset("cpu"))
        for job in jobs.values():
            job()
        return Machine.log

    return run


def test_another_compilers_code_serves_after_a_check(process):
    assert process(OTHER, precompile=True) == [f"compile with {OTHER}"]
    assert process(VERIFIED) == [f"check {OTHER}", f"run {OTHER}"]
    assert "with another compiler" in trust.standing(KERNEL, Target.preset("cpu"), SPEC.problem)
    assert process(VERIFIED) == [f"run {OTHER}"]
    assert process("no compiler") == [f"check {OTHER}", f"run {OTHER}"]


def test_a_compiler_prefers_its_own_entry_and_is_then_trusted(process):
    process(OTHER)
    assert process(VERIFIED, precompile=True) == [f"compile with {VERIFIED}"]
    assert process(VERIFIED) == [f"run {VERIFIED}"]
    assert process(OTHER) == [f"run {OTHER}"]


def test_a_failed_check_counts_only_against_that_compilers_code(process):
    process(FAULTY, precompile=True)
    with pytest.warns(GemmWarning, match="switched off"):
        assert process(OTHER) == [f"check {FAULTY}"]
    process(OTHER, precompile=True)
    assert process(OTHER) == [f"check {OTHER}", f"run {OTHER}"]


def test_a_job_that_cannot_store_raises_and_leaves_nothing(process, tmp_path, monkeypatch):
    def full_disk(path, contents):
        path.touch()
        raise OSError("No space left on device")

    monkeypatch.setattr("pathlib.Path.write_bytes", full_disk)
    with pytest.raises(OSError, match="No space"):
        process(VERIFIED, precompile=True)
    assert not list(tmp_path.iterdir())
