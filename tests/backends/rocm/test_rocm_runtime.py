"""The calls to the HIP runtime, against a stand-in library. No kernel runs here."""

import ctypes
import struct
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, integers, sampled

import gemmcore
from gemmcore import (
    BackendUnavailableError,
    CompileError,
    GemmSpec,
    GemmWarning,
    LaunchError,
    Target,
    hookimpl,
)
from gemmcore._selection.trust import Unchecked
from gemmcore.backends import rocm
from gemmcore.backends.rocm.kernels import skinny
from gemmcore.backends.rocm.runtime import compiler, toolchain
from gemmcore.backends.rocm.runtime import hip as runtime
from gemmcore.testing import check_result

STREAM = 0x7000000033
ELF_MACHINES = {"gfx90a": 0x3F, "gfx942": 0x4C, "gfx950": 0x4F}  # EF_AMDGPU_MACH, from LLVM's AMDGPU guide
SPEC = GemmSpec(integers(3, 80)[:, :64], integers(100, 64), integers(100, dtype=torch.float32))
PINNED = SPEC.replace(kernel=Unchecked("rocm.skinny"))


class Record(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_ulong) for name in ("loads", "launches", "load_status", "launch_status")),
        ("last_error", ctypes.c_ulong),
        ("sizes", ctypes.c_ulong * 7),
        ("stream", ctypes.c_ulong),
        ("argument_bytes", ctypes.c_ulong),
        ("image", ctypes.c_ubyte * 64),
        ("entry", ctypes.c_char * 64),
        ("arguments", ctypes.c_ubyte * 4096),
    )


class AsAmd:
    arch = "gfx942"

    @hookimpl
    def gemmcore_target(self, device):
        return Target.preset(self.arch)


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    machine = AsAmd()
    machine.device = 0
    monkeypatch.setattr(torch.cuda, "current_device", lambda: machine.device)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: STREAM + device, raising=False)
    gemmcore.register(machine)
    yield machine
    runtime._hip.cache_clear()
    runtime._function.cache_clear()


@pytest.fixture
def hip(tmp_path, monkeypatch):
    """As with a real torch, the runtime is only a dependency of the library that Python imports."""
    tools, library, extension = toolchain.find(), tmp_path / "libamdhip64.so", tmp_path / "torch_C.so"
    options = ["--target=x86_64-linux-gnu", "-x", "c", "-fPIC", "-c"]
    source = (ROOT / "tests/data/hip_stand_in.c").read_bytes()
    library.write_bytes(tools.link([], [tools.compile(options, source, "it")], "it"))
    extension.write_bytes(tools.link([str(library)], [tools.compile(options, b"int x;", "it")], "it"))
    monkeypatch.setattr(torch._C, "__file__", str(extension))
    return Record.in_dll(ctypes.CDLL(str(library)), "record")


@pytest.mark.parametrize("arch", sampled(ELF_MACHINES, "gfx942"))
def test_a_launch_is_as_the_code_object_expects(hip, machine, arch):
    machine.arch, target = arch, Target.preset(arch)
    out = gemmcore.run(PINNED)
    image = bytes(hip.image)
    assert (image[:4], struct.unpack_from("HH", image, 16), image[48]) == (
        b"\x7fELF",
        (3, 224),
        ELF_MACHINES[arch],
    )
    assert (hip.entry, list(hip.sizes), hip.stream) == (b"skinny", [100, 1, 1, 1024, 1, 1, 0], STREAM)

    config = skinny.choose_config(SPEC.problem, target)
    metadata = compiler.metadata(compiler.assembly(config.program(), arch), "skinny")
    # The compiler has checked these fields' offsets against the kernel's struct.
    given, no_scale = config.program().parameters.unpack(bytes(hip.arguments)), (0, 0, 0)
    result = given.pop("result")
    matrices = [result["out"], *result["inputs"], result["a_scale"], result["b_scale"]]
    assert [tuple(each.values()) for each in matrices] == [
        *((out.data_ptr(), 0, 100, 1, 1), (SPEC.bias.data_ptr(), 0, 0, 1, 2)),
        *(no_scale, no_scale),
    ]
    assert (result["gain"], result["m"], result["n"]) == (1, 3, 100)
    assert given == {
        "a": {"data": SPEC.a.data_ptr(), "stride": 80},
        "b": {"data": SPEC.b.data_ptr(), "stride": 64},
        "k": 64,
        **skinny.schedule(config, SPEC.problem, target)._asdict(),
    }
    assert hip.argument_bytes == compiler.number(metadata, "kernarg_segment_size")


def test_positional_arguments_lie_where_the_code_object_has_them(hip):
    source = """struct Pair { int* first; int second; };
        extern "C" __global__ void kernel(int a, Pair b, float c, int* d, int* e) {
          *d = a + b.second + c;
        }"""
    start = rocm.launcher(rocm.Program(source, "kernel", 64, "i {Pi} f P P"), Target.preset("gfx942"), (3, 2))
    start(1, SPEC.a, 2, 0.5, SPEC.b, None)
    given = struct.unpack_from("i4x Pi4x f4x P P", bytes(hip.arguments))
    assert given == (1, SPEC.a.data_ptr(), 2, 0.5, SPEC.b.data_ptr(), 0)
    assert (hip.argument_bytes, list(hip.sizes)) == (48, [3, 2, 1, 64, 1, 1, 0])


def test_a_module_is_loaded_once_for_each_device(hip, machine):
    for machine.device, loads in ((0, 1), (0, 1), (1, 2)):
        gemmcore.register(machine)  # forgets the routes, as the tensors cannot change device here
        gemmcore.run(PINNED)
        assert (hip.loads, hip.stream) == (loads, STREAM + machine.device)


@pytest.mark.parametrize(("status", "error"), [("load_status", CompileError), ("launch_status", LaunchError)])
def test_an_error_carries_the_runtimes_words(hip, status, error):
    setattr(hip, status, 209)
    with pytest.raises(error, match=r"no kernel image \(HIP error 209\)"):
        gemmcore.run(PINNED)
    assert not hip.last_error  # or the fallback's first launch would report it


def test_kernels_that_compute_nothing_on_this_hardware_are_switched_off(hip, tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMCORE_CACHE_DIR", str(tmp_path))
    with pytest.warns(GemmWarning, match="rocm.* is switched off") as caught:
        check_result(gemmcore.run(SPEC), SPEC, exact=True)
    assert len(caught) == 3 and hip.launches


def test_a_torch_without_hip_is_named():
    with pytest.raises(BackendUnavailableError, match="ROCm build of torch"):
        gemmcore.run(PINNED)


def test_a_rocm_device_is_described_by_its_own_properties(monkeypatch):
    properties = {"multi_processor_count": 228, "shared_memory_per_block": 65536}
    found = SimpleNamespace(gcnArchName="gfx942:sramecc+:xnack-", **properties)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: found)
    assert rocm.gemmcore_target(torch.device("cuda", 0)) == Target.preset("gfx942").replace(
        multiprocessors=228
    )
