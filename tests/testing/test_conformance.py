"""Every built-in kernel faces the shared suite, and the suite catches wrong kernels."""

import pytest
import torch
from helpers import cpu_kernel, multiply

import gemmcore
from gemmcore import Access, Dim
from gemmcore._selection.registry import target_of
from gemmcore.testing import ConformanceError, check_kernel, conformance_cases

GROUPS = (
    "sizes",
    "operands",
    "configs",
    "random",
    "values",
    "rounding",
    "scales",
    "fusion",
    "ready",
    "invariance",
    "views",
    "streams",
)


GPU_SLICES = 12  # of each kernel's cases, so that several processes can share its compilations


def built_in_runs():
    for name, kernel in gemmcore.kernels().items():
        if name.startswith(("cuda.", "torch.")):
            for index in range(GPU_SLICES):
                yield pytest.param(name, "cuda", slice(index, None, GPU_SLICES), marks=pytest.mark.gpu)
            if kernel.support.runs_on("cpu"):
                yield name, "cpu", slice(None)


@pytest.mark.parametrize(("name", "device", "part"), list(built_in_runs()))
def test_built_in_kernel(name, device, part):
    if not gemmcore.kernels()[name].support.runs_on(target_of(torch.empty(0, device=device).device)):
        pytest.skip("this GPU is not the kernel's")
    outcomes = [case.run() for case in conformance_cases(name, device)[part]]
    assert not [f"{each.case}: {each.detail}" for each in outcomes if each.status == "failed"]
    assert sum(outcome.status == "passed" for outcome in outcomes) > 60 / (part.step or 1)


def drops_the_k_tail(spec, out):
    k = spec.a.shape[1] // 16 * 16
    multiply(spec.replace(a=spec.a[:, :k], b=spec.b[:, :k]), out)


def ignores_a_stride(spec, out):
    multiply(spec.replace(b=spec.b.as_strided(spec.b.shape, (spec.b.shape[1], 1))), out)


def ignores_the_bias(spec, out):
    multiply(spec.replace(bias=None), out)


def writes_past_the_end(spec, out):
    multiply(spec, out)
    end = out.storage_offset() + (out.shape[0] - 1) * out.stride(0) + out.shape[1]
    if end * out.itemsize < out.untyped_storage().nbytes():
        out.as_strided((), (), end).zero_()


def reads_past_the_end(spec, out):
    multiply(spec, out)
    if spec.a.storage_offset():
        out += 0 * spec.a.as_strided((), (), spec.a.storage_offset() - 1)


def skips_the_last_column(spec, out):
    bias = None if spec.bias is None else spec.bias[:-1]
    multiply(spec.replace(b=spec.b[:-1], bias=bias), out[:, :-1])


def rounds_before_the_bias(spec, out):
    multiply(spec.replace(bias=None), out)
    if spec.bias is not None:
        out += spec.bias


def sums_halves_in_16_bits(spec, out):
    parts = zip(spec.a.float().chunk(2, 1), spec.b.float().chunk(2, 1), strict=True)
    total = sum((a @ b.T).to(out.dtype).float() for a, b in parts)
    out.copy_(total if spec.bias is None else total + spec.bias)


def edits_its_input(spec, out):
    multiply(spec, out)
    spec.a[0, 0] = 99


ROWS = Access(layouts=("packed", "row"), alignment=2)
WIDE = {"a": ROWS, "b": ROWS, "out": ROWS, "bias": True}


@pytest.mark.parametrize(
    ("launch", "finding"),
    [
        (drops_the_k_tail, "wrong result"),
        (ignores_a_stride, "wrong result"),
        (ignores_the_bias, "wrong result"),
        (writes_past_the_end, "stray write: 1 elements in or around out"),
        (reads_past_the_end, "it is nan"),
        (skips_the_last_column, "it is nan"),
        (rounds_before_the_bias, "wrong result"),
        (sums_halves_in_16_bits, "wrong result"),
        (edits_its_input, "stray write: 1 elements in or around a"),
    ],
)
def test_a_wrong_kernel_is_caught(add_kernels, launch, finding):
    add_kernels(cpu_kernel(launch=launch, **WIDE))
    with pytest.raises(ConformanceError, match=finding):
        check_kernel("acme.gemm", "cpu")


@pytest.mark.parametrize(
    "support",
    [
        WIDE,
        {},
        {"m": Dim(max=4), "k": Dim(multiple_of=8)},
        {"m": Dim(min=16, max=16), "n": Dim(min=64, multiple_of=64)},
    ],
)
def test_a_right_kernel_passes(add_kernels, support):
    add_kernels(cpu_kernel(**support))
    outcomes = check_kernel("acme.gemm", "cpu")
    assert {outcome.case.partition(":")[0] for outcome in outcomes} == set(GROUPS) - {"configs"}


def test_a_kernel_that_only_writes_zeros_passes_nothing(add_kernels):
    add_kernels(cpu_kernel(launch=lambda spec, out: out.zero_()))
    statuses = {case.run().status for case in conformance_cases("acme.gemm", "cpu")}
    assert statuses == {"failed", "refused", "skipped"}


def test_a_fault_in_one_config_is_caught(add_kernels):
    def config(problem, target):
        return problem.m > 100 and problem.n > 600 and problem.b.layout == "row"

    def build(problem, target):
        return skips_the_last_column if config(problem, target) else multiply

    add_kernels(cpu_kernel(build=build, options={"config": config}, **WIDE))
    cases = [case for case in conformance_cases("acme.gemm", "cpu") if case.name.startswith("configs")]
    assert {case.run().status for case in cases} == {"passed", "failed"}


def test_a_fault_at_the_declared_limit_is_caught(add_kernels):
    def launch(spec, out):
        (multiply if len(spec.b) < 5000 else skips_the_last_column)(spec, out)

    add_kernels(cpu_kernel(launch=launch, n=Dim(max=5000)))
    with pytest.raises(ConformanceError, match="sizes: M=5 N=5000"):
        check_kernel("acme.gemm", "cpu")


@pytest.mark.exhaustive
def test_a_kernel_that_takes_only_a_packing_passes(add_kernels):
    def launch(spec, out):
        sums = spec.a.double() @ gemmcore.dequantize(spec.b, torch.float64).mT
        out.copy_(sums.float() + (0 if spec.bias is None else spec.bias.float()))

    real = gemmcore.kernels()["torch.cublaslt_mxfp8"]
    add_kernels(
        cpu_kernel(launch=launch, options={"config": real.config}, **dict(real.support) | {"archs": ("cpu",)})
    )
    outcomes = [case.run() for case in conformance_cases("acme.gemm", "cpu")]
    assert not [f"{each.case}: {each.detail}" for each in outcomes if each.status == "failed"]
    assert sum(outcome.status == "passed" for outcome in outcomes) > 60


@pytest.mark.gpu
def test_a_kernel_on_the_wrong_stream_is_caught(add_kernels):
    def launch(spec, out):
        with torch.cuda.stream(torch.cuda.default_stream()):
            multiply(spec, out)

    add_kernels(cpu_kernel(launch=launch, archs=("sm_80+",)))
    (case,) = (
        case for case in conformance_cases("acme.gemm", "cuda") if case.name == "streams: current stream"
    )
    assert case.run().status == "failed"
