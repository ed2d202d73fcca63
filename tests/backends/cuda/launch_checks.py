"""Run by test_cuda_launch.py. The tensors are on the CPU, and only their addresses reach the driver."""

import ctypes
import struct
import threading
from ctypes import c_uint32, c_uint64

import pytest
import torch

import gemmcore
from gemmcore import LaunchError, Operand, Problem, SpecError, Target
from gemmcore._problem.problem import plain_problem
from gemmcore._spec.prepared import unwrap
from gemmcore.backends import cuda
from gemmcore.backends.cuda.kernels import floor
from gemmcore.backends.cuda.runtime import driver
from gemmcore.formats import stored
from gemmcore.plugin import LaunchRefused
from gemmcore.testing import make_spec

H100, STREAM, PRIMARY_CONTEXT = Target.preset("h100"), 0x5151, 0x1000
INVALID_CLUSTER_SIZE, OUT_OF_RESOURCES = 912, 701
BIAS = Operand(layout="vector")


class Launch(ctypes.Structure):
    _fields_ = (
        *(("function", c_uint64), ("stream", c_uint64)),
        *((name, c_uint32 * 3) for name in ("grid", "block", "cluster")),
        *((name, c_uint32) for name in ("shared_bytes", "pdl", "padding")),
        ("arguments", ctypes.c_ubyte * 4096),
    )


class Record(ctypes.Structure):
    _fields_ = (
        *(("launches", c_uint32), ("cluster_status", c_uint32)),
        *((name, c_uint64) for name in ("context", "pushed", "modules")),
        *(("argument_bytes", c_uint32 * 256), ("launch", Launch * 8)),
    )


RECORD = Record.in_dll(ctypes.CDLL("libcuda.so.1"), "record")
PROGRAMS = {}


@pytest.fixture(autouse=True)
def as_if_on_a_gpu(monkeypatch):
    def load(program, *where, real=driver.load):
        function = real(program, *where)
        PROGRAMS[function], RECORD.argument_bytes[function] = program, program.arguments.size
        return function

    monkeypatch.setattr(driver, "load", load)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: STREAM, raising=False)
    RECORD.launches = RECORD.cluster_status = 0


def launched(name, problem):
    """The spec, and each launch with its arguments by name."""
    spec = make_spec(problem)
    spec = spec.replace(b=unwrap(spec.b))
    gemmcore.kernels()[name].build(problem, H100)(spec, spec.out)
    launches = RECORD.launch[: RECORD.launches]
    return spec, [
        (each, PROGRAMS[each.function].arguments.unpack(bytes(each.arguments))) for each in launches
    ]


def operands(launch, arguments):
    """The address and the row stride, in bytes, that the kernel was given for a and for b."""
    if "operands" in arguments:
        own = arguments["operands"]
        b_stride = own["b_stride"] if "b_stride" in own else own["pair_stride"] // 2
        return [(own["a"], own["a_stride"]), (own["b"], b_stride)]
    if "rows" in arguments:
        maps = [struct.unpack_from("Q24xQ", arguments[side]["map"]) for side in ("rows", "columns")]
        return maps[::-1] if PROGRAMS[launch.function].config["kSwapped"] else maps
    return [(arguments[role]["data"], arguments[role]["stride"]) for role in "ab"]


def in_rows(problem):
    return problem.replace(a=problem.a.replace(layout="row"), b=problem.b.replace(layout="row"), bias=BIAS)


@pytest.mark.parametrize(
    ("name", "m", "formats"),
    [
        ("cuda.gemv", 1, ("bf16", "bf16", "bf16")),
        ("cuda.gemv_fp8", 1, ("bf16", "fp8_e4m3", "bf16")),
        ("cuda.decode", 5, ("bf16", "bf16", "bf16")),
        ("cuda.decode_quant_sm80", 5, ("fp8_e4m3", "fp8_e4m3", "bf16")),
        ("cuda.hopper", 17, ("bf16", "bf16", "bf16")),
        ("cuda.hopper", 300, ("bf16", "bf16", "bf16")),
        ("cuda.hopper_quant", 40, ("bf16", "mxfp4", "bf16")),
        ("cuda.tiled", 40, ("bf16", "bf16", "bf16")),
    ],
)
def test_each_tensor_reaches_its_own_argument(name, m, formats):
    spec, [(launch, arguments)] = launched(name, in_rows(plain_problem(m, 200, 256, formats)))
    for (address, stride), tensor in zip(
        operands(launch, arguments), map(stored, (spec.a, spec.b)), strict=True
    ):
        assert address == tensor.data_ptr()
        assert stride == tensor.stride(0) * tensor.itemsize or len(tensor) == 1
    epilogue = arguments["epilogue"]
    rest = epilogue.get("rest", epilogue)
    assert (rest["out"]["data"], rest["out"]["row_stride"]) == (spec.out.data_ptr(), 200)
    assert (rest["bias"]["data"], rest["bias"]["row_stride"]) == (spec.bias.data_ptr(), 0)
    for role in "ab" if "scales" in epilogue else ():
        given = [epilogue["scales"][each]["data"] for each in (role, f"inner_{role}")]
        scale = getattr(getattr(spec, role), "scale", None)
        assert sorted(given) == [0, 0 if scale is None else scale.data_ptr()]
    assert (launch.stream, launch.block[0]) == (STREAM, PROGRAMS[launch.function].threads)
    assert launch.pdl == (not name.endswith("sm80")) and launch.shared_bytes <= H100.shared_memory


def test_quantised_activations_go_from_the_first_launch_to_the_second():
    problem = plain_problem(5, 200, 256, ("bf16", "int8", "bf16")).replace(quantize_a="int8")
    spec, [(_, first), (_, second)] = launched("cuda.decode_quant", problem)
    assert first["x"] == spec.a.data_ptr()
    assert first["to"]["data"] == second["operands"]["a"]
    assert first["to"]["scales"] == second["epilogue"]["scales"]["a"]["data"]


@pytest.mark.parametrize(("name", "splits", "launches"), [("cuda.hopper", 4, 1), ("cuda.tiled", 11, 2)])
def test_splits_are_a_cluster_or_get_a_second_pass(name, splits, launches):
    _, found = launched(name, Problem(m=40, n=200, k=4096, split_k=splits))
    (first, arguments), (_, last) = found[0], found[-1]
    assert (len(found), first.grid[1], first.cluster[1]) == (launches, splits, splits if launches == 1 else 1)
    assert launches == 1 or arguments["epilogue"]["out"]["data"] == last["partials"]


@pytest.mark.parametrize(
    ("status", "error"), [(INVALID_CLUSTER_SIZE, LaunchRefused), (OUT_OF_RESOURCES, LaunchError)]
)
def test_only_a_cluster_that_does_not_fit_lets_another_kernel_take_over(status, error):
    RECORD.cluster_status = status
    with pytest.raises(LaunchError, match=f"a stand-in's error .CUDA error {status}") as raised:
        launched("cuda.hopper", Problem(m=40, n=200, k=4096, split_k=4))
    assert raised.type is error


def test_per_tensor_quantising_needs_no_blocks_to_run_together():
    x = torch.ones(512, 512)
    gemmcore.formats.encoded(
        x, "fp8", "tensor", quantizer=cuda.gemmcore_quantizer(H100, "fp8_e4m3", "tensor")
    )
    passes = [PROGRAMS[each.function].arguments.unpack(bytes(each.arguments)) for each in RECORD.launch[:2]]
    assert (RECORD.launches, [each["only_measures"] for each in passes]) == (2, [True, False])


@pytest.mark.parametrize("context", [0, 0x77])
def test_a_thread_with_no_context_or_a_foreign_one_launches(context):
    read = floor.reader(tensor := torch.zeros(64), H100)
    RECORD.context = context
    thread = threading.Thread(target=read, args=(tensor,))
    thread.start()
    thread.join()
    assert (RECORD.launches, RECORD.context) == (1, context or PRIMARY_CONTEXT)
    RECORD.context = PRIMARY_CONTEXT


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"grid": (1, 70000)}, "grid is"),
        ({"grid": (3,), "cluster": (2,)}, "whole clusters"),
        ({"grid": (1,), "shared_bytes": 2**20}, "shared_bytes is"),
    ],
)
def test_a_bad_launch_is_refused_before_the_driver_sees_it(options, words):
    with pytest.raises(SpecError, match=words):
        cuda.launcher(floor.PROGRAM, H100, **options)
    with pytest.raises(SpecError, match="takes 24 bytes of arguments, not 8"):
        cuda.launcher(floor.PROGRAM, H100, (1,))(bytes(8))
    assert not RECORD.launches


@pytest.mark.parametrize(("splits", "is_moved"), [(2, True), (3, False)])
def test_tiles_share_rows_only_where_their_splits_add_up_alike(splits, is_moved):
    _, [(_, arguments)] = launched("cuda.hopper", Problem(m=200, n=200, k=4096, split_k=splits))
    assert (arguments["plan"]["last_row"] < 200) == is_moved
