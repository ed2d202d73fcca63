"""What the CUDA backend promises besides right results."""

import dataclasses

import pytest
import torch
from helpers import integers

import gemmcore
from gemmcore import GemmSpec, SpecError
from gemmcore._problem.problem import plain_problem
from gemmcore._selection.registry import target_of
from gemmcore.backends.cuda.kernels import decode
from gemmcore.testing import check_result, make_spec

pytestmark = pytest.mark.gpu


def test_no_device_memory_beyond_the_result():
    spec = make_spec(plain_problem(16, 4096, 4096), "cuda").replace(out=None)
    weight = spec.b
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = [gemmcore.run(spec.replace(b=b)) for b in (weight, gemmcore.prepare(weight))]
    assert gemmcore.explain(spec).kernel.startswith("cuda.")
    assert torch.cuda.max_memory_allocated() - before == sum(result.nbytes for result in results)


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_120"])
@pytest.mark.parametrize("sizes", [(1, 4096, 4096), (16, 9001, 2888)])
def test_the_partitions_of_other_gpus(add_kernels, arch, sizes):
    ampere = gemmcore.kernels()["cuda.decode_sm80"]

    def build(problem, target):
        other = gemmcore.Target.preset(arch)
        shared_memory = min(other.shared_memory, target.shared_memory)
        return ampere.build(problem, other.replace(arch=target.arch, shared_memory=shared_memory))

    add_kernels(dataclasses.replace(ampere, name="other.gpu", build=build))
    spec = make_spec(plain_problem(*sizes), "cuda", data="integers").replace(kernel="other.gpu")
    check_result(gemmcore.run(spec), spec, exact=True)


def test_a_deep_ring_is_not_overwritten_before_it_is_read(monkeypatch):
    """With many copies in flight, loads from shared memory queue behind those of the activations."""
    monkeypatch.setitem(decode.RING_BYTES, 16, 160 * 1024)
    spec = make_spec(plain_problem(16, 4096, 14336), "cuda", data="integers")
    spec = spec.replace(out=None, kernel="cuda.decode")
    first, *others = (gemmcore.run(spec) for _ in range(200))
    check_result(first, spec, exact=True)
    assert all(torch.equal(first, other) for other in others)


def test_mixed_devices_are_refused():
    with pytest.raises(SpecError, match="b is on cpu but a is on cuda:0"):
        gemmcore.linear(integers(1, 8, device="cuda"), integers(8, 8))


def test_the_operands_device_is_used():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs, so it proves nothing here")
    spec = GemmSpec(integers(4, 64, device="cuda:1"), integers(64, 64, device="cuda:1"))
    check_result(gemmcore.run(spec), spec, exact=True)
    assert torch.cuda.current_device() == 0
    assert target_of(spec.a.device).vendor == "nvidia"


def test_a_cached_kernel_needs_no_compiler_and_a_damaged_one_is_rebuilt(python, tmp_path):
    script = """
import sys, torch, gemmcore
x = torch.ones(1, 64, device="cuda", dtype=torch.bfloat16)
assert gemmcore.linear(x, x).item() == 64
print("cupy" in sys.modules)
"""

    def compiled():
        return python("-W", "error", "-c", script, env={"GEMMCORE_CACHE_DIR": str(tmp_path)}).stdout.strip()

    assert [compiled(), compiled()] == ["True", "False"]
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:1000])
    assert compiled() == "True"


@pytest.mark.parametrize(
    ("kernel", "split_k", "copies"),
    [("cuda.hopper", 8, 0), ("cuda.tiled", 11, 11), ("cuda.tiled_sm75", 2, 2)],
)
def test_scratch_memory_is_as_stated(kernel, split_k, copies):
    spec = make_spec(plain_problem(64, 128, 4096, ("fp16",) * 3).replace(split_k=split_k), "cuda").replace(
        kernel=kernel
    )
    if gemmcore.explain(spec).kernel is None:
        pytest.skip("this GPU is not the kernel's")
    gemmcore.plan(spec)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gemmcore.run(spec)
    assert torch.cuda.max_memory_allocated() - before == copies * 64 * 128 * 4


@pytest.mark.parametrize("sms", [16, 32])
def test_a_green_context_gets_the_same_bytes_and_a_kernel_that_fits(python, sms):
    script = f"""
import torch, gemmcore
from gemmcore._problem.problem import plain_problem
from gemmcore.testing import check_result, make_spec
from cuda.bindings import driver as cu

def call(name, *arguments):
    status, *results = getattr(cu, name)(*arguments)
    assert not status, (name, status)
    return results[0]

x = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
specs = [make_spec(plain_problem(m, 128, 8192), "cuda", data="integers") for m in (8, 64)]
whole = call("cuDeviceGetDevResource", 0, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
no_coscheduling = 1  # CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING
parts = call("cuDevSmResourceSplitByCount", 1, whole, int(no_coscheduling), {sms})
context = call("cuGreenCtxCreate", call("cuDevResourceGenerateDesc", parts[:1], 1), 0, 1)
torch.cuda.synchronize()
stream = torch.cuda.ExternalStream(int(call("cuGreenCtxStreamCreate", context, 1, 0)))
with torch.cuda.stream(stream):
    found = gemmcore.quantize(x, "fp8", scale="tensor")
    results = [gemmcore.run(spec) for spec in specs]
stream.synchronize()
expected = gemmcore.quantize(x.cpu(), "fp8", scale="tensor")
assert torch.equal(gemmcore.dequantize(found).cpu(), gemmcore.dequantize(expected))
for result, spec in zip(results, specs):
    check_result(result, spec, exact=True)
"""
    python("-W", "error::UserWarning", "-c", script)


def test_two_gemms_wait_for_one_producer(python):
    script = """
import torch, gemmcore
from gemmcore import GemmSpec, Ready
source, b = (torch.randint(-2, 3, (rows, 512), device="cuda").bfloat16() for rows in (4096, 4096))
a, flags = source.clone(), torch.ones(8, dtype=torch.int32, device="cuda")
spec, streams = GemmSpec(a, b, ready=Ready(flags, 512, timeout_s=5)), [torch.cuda.Stream() for _ in range(3)]
expected = gemmcore.run(spec)
def produce():
    torch.cuda._sleep(10**7)
    torch.add(source, 0, out=a)
    flags.fill_(1)
produce(), a.zero_(), flags.zero_()
outs = [torch.empty_like(expected) for _ in range(2)]
torch.cuda.synchronize()
for stream, out in zip(streams, outs):
    with torch.cuda.stream(stream):
        gemmcore.run(spec.replace(out=out))
with torch.cuda.stream(streams[2]):
    produce()
torch.cuda.synchronize()
assert all(torch.equal(out, expected) for out in outs)
"""
    python("-c", script)
