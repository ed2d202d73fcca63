"""The torch backend on AMD's architectures, with the stand-in for hipBLASLt."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gemmcore
from gemmcore import Operand, Problem
from gemmcore.backends.pytorch import libraries, matmul, products
from gemmcore.backends.rocm.archs import ARCHITECTURES, RDNA3
from gemmcore.backends.rocm.runtime.hipblaslt_stand_in import StandIn
from gemmcore.testing import check_result, conformance_cases, make_spec, simulate

FP8 = "fp8_e4m3"


class Library(TorchDispatchMode):
    """Notes the operands' type in each GEMM, and hands the 16-bit ones to the stand-in."""

    def __init__(self, arch):
        super().__init__()
        self.stand_in, self.dtypes = StandIn(arch), []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.bmm):
            self.dtypes.append(args[0].dtype)
            if args[0].itemsize == 2:
                return self.stand_in.__torch_dispatch__(func, types, args, kwargs)
        return func(*args, **(kwargs or {}))


@pytest.fixture
def on_rocm(monkeypatch):
    """Within its block, CPU tensors reach the library. It yields the list of the GEMMs' types."""
    product = products.fp32_product

    @contextlib.contextmanager
    def block(arch):
        library = Library(arch)

        def through_the_library(*arguments):
            with library:
                return product(*arguments)

        monkeypatch.setattr(libraries, "gives_fp32_sums", lambda out: True)
        monkeypatch.setattr(products, "fp32_product", through_the_library)
        with simulate(arch):
            yield library.dtypes

    return block


def run_exactly(b, k=640, **options):
    spec = make_spec(Problem(m=5, n=130, k=k, b=b, **options), data="integers").replace(kernel="torch.matmul")
    check_result(gemmcore.run(spec), spec, exact=True)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_operands_stay_in_16_bits_where_the_matrix_cores_keep_the_contract(on_rocm, arch):
    is_exact, flushes = arch not in RDNA3, ARCHITECTURES[arch].mfma_flushes
    fp8 = Operand(format=FP8, scale="row")
    for b, options, is_narrow in (
        (Operand(), {}, is_exact and not flushes),
        (fp8, {}, is_exact and not flushes),
        (fp8, {"quantize_a": FP8}, is_exact),
    ):
        with on_rocm(arch) as dtypes:
            run_exactly(b, **options)
        assert dtypes == [torch.bfloat16 if is_narrow else torch.float32]


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100"])
@pytest.mark.parametrize("format", [FP8, "int8"])
def test_block_scales_take_one_gemm_and_one_more_for_a_last_short_block(on_rocm, arch, format):
    for k, batch, gemms in ((4096, (), 1), (4100, (2,), 2)):
        with on_rocm(arch) as dtypes:
            run_exactly(
                Operand(format=format, scale="block"), k, batch=batch, quantize_a=format, a_scale="group"
            )
        assert len(dtypes) == gemms


def test_blocks_go_a_few_at_a_time_where_their_sums_would_pass_a_step(on_rocm, monkeypatch):
    monkeypatch.setattr(matmul, "_span_sums", lambda *_: 3 * 5 * 130)
    with on_rocm("gfx942") as dtypes:
        run_exactly(Operand(format=FP8, scale="block"), 7 * 128)
    assert len(dtypes) == 3


@pytest.mark.exhaustive
def test_the_shared_suite(on_rocm):
    with on_rocm("gfx942") as dtypes:
        cases = conformance_cases("torch.matmul", "cpu")
        outcomes = [each.run() for each in cases if each.name.startswith(("values",))]
    assert not [each for each in outcomes if each.status == "failed"]
    assert {torch.bfloat16, torch.float16} <= set(dtypes)


@pytest.mark.parametrize(("library", "is_narrow"), [("Cublaslt", True), ("Cublas", True), ("Ck", False)])
def test_composable_kernel_is_not_asked_for_fp32_sums(monkeypatch, library, is_narrow):
    preferred = getattr(torch._C._BlasBackend, library)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.backends.cuda, "preferred_blas_library", lambda: preferred)
    assert libraries.gives_fp32_sums(SimpleNamespace(is_cuda=True)) == is_narrow
