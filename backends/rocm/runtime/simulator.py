"""Builds a program for the host, and runs it lane by lane. csrc_hip/simulator/scheduler.cpp says how."""

import ctypes
import functools
import math
import platform
import tempfile
import threading
from collections.abc import Callable
from ctypes import POINTER, c_char, c_char_p, c_uint64, c_void_p

import torch

from gemmcore import BackendUnavailableError, LaunchError
from gemmcore._base.overlap import extent
from gemmcore.backends.rocm.runtime import toolchain
from gemmcore.backends.rocm.runtime.program import MAX_THREADS, SOURCES, Argument, Grid, Program
from gemmcore.jit import cache
from gemmcore.jit.sources import read_source
from gemmcore.testing import _simulation

# Not a power of two, or the lanes' stacks would all compete for the same few cache lines.
STACK_BYTES = 64 * 1024 + 1088
MAX_DIMS = 8

HOST_OPTIONS = (
    *("--target=x86_64-linux-gnu", "-x", "c++", "-std=c++20", "-O2", "-mf16c", "-mpopcnt", "-fPIC", "-c"),
    *("-nostdinc", "-fno-exceptions", "-fno-rtti", "-fno-strict-aliasing", "-fvisibility=hidden"),
    "-fno-stack-protector",
)
_LLVM_OPTIONS = (
    # A call for every access that is not plainly to the stack, and no shadow memory.
    *("asan-instrumentation-with-call-threshold=0", "asan-stack=0", "asan-globals=0", "asan-opt-stack=1"),
    *("asan-opt-globals=0", "asan-opt-same-temp=0", "asan-kernel-mem-intrinsic-prefix"),
    "disable-vector-combine",  # which splits loads, so that they would seem to conflict in LDS
    # One address for each use of a cross-lane instruction: wrappers are inlined, and no call is duplicated.
    *(
        "inline-threshold=100000",
        "disable-tail-duplicate",
        "disable-early-taildup",
        "tail-dup-placement=false",
    ),
)
KERNEL_OPTIONS = (
    *("-fsanitize=kernel-address,integer-divide-by-zero", "-fno-sanitize-recover=integer-divide-by-zero"),
    *("-fconvergent-functions", "-fno-vectorize", "-fno-slp-vectorize", "-Wno-pass-failed"),
    *(f"-Wframe-larger-than={STACK_BYTES // 2}", "-Werror=frame-larger-than"),
    *(word for option in _LLVM_OPTIONS for word in ("-mllvm", f"-{option}")),
)

_lock = threading.Lock()


class _Tensor(ctypes.Structure):
    """As in machine.h, and so is _Launch."""

    _fields_ = (
        *((name, c_uint64) for name in ("start", "span", "run", "dims")),
        ("dim", c_uint64 * 2 * MAX_DIMS),
        ("was_read", c_void_p),
        *((name, c_uint64) for name in ("read", "read_again", "written")),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        ("arguments", c_char_p),
        ("tensors", POINTER(_Tensor)),
        ("tensor_count", c_uint64),
        ("grid", c_uint64 * 3),
        ("threads", c_uint64),
        ("order", c_void_p),
        ("seed", c_uint64),
        ("stacks", c_void_p),
        ("stack_bytes", c_uint64),
        ("counts_banks", c_uint64),
        ("bank_conflicts", c_uint64),
        ("fault", c_char * 400),
    )


def launcher(program: Program, arch: str, grid: Grid) -> Callable[..., None]:
    module = _module(program, arch, toolchain.find())

    def launch(*arguments: Argument) -> None:
        simulation = _simulation.current_simulation()
        tensors = (_Tensor * len(arguments))()
        given = {index: each for index, each in enumerate(arguments) if isinstance(each, torch.Tensor)}
        bitmaps = [_describe(tensor, tensors[index]) for index, tensor in given.items()]
        with _lock:
            seed = simulation.chance.getrandbits(63)
            order = torch.randperm(
                math.prod(grid), generator=torch.Generator().manual_seed(seed), device="cpu"
            )
            described = _Launch(
                *(program.pack(arguments), tensors, len(tensors), grid, program.threads),
                *(order.data_ptr(), seed, _stacks().data_ptr(), STACK_BYTES, simulation.counts_banks),
            )
            module.sim_launch(ctypes.byref(described))
        del bitmaps
        if described.fault:
            raise LaunchError(f"the simulator stopped {program.entry} {described.fault.decode()}")
        used = (tensors[index] for index in given)
        traffic = tuple(
            _simulation.Traffic(each.start, each.read, each.read_again, each.written) for each in used
        )
        simulation.launches.append(
            _simulation.SimulatedLaunch(
                program.entry, traffic, described.bank_conflicts if simulation.counts_banks else None
            )
        )

    return launch


def _describe(tensor: torch.Tensor, into: _Tensor) -> ctypes.Array[c_char]:
    """Says which bytes are the tensor's own. Returns its bitmap, which must outlive the launch."""
    if not tensor.is_cpu:
        raise LaunchError(f"a tensor is on {tensor.device}; the simulator takes only CPU tensors")
    run = reach = tensor.itemsize
    dims: list[tuple[int, int]] = []
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        stride *= tensor.itemsize
        if size == 1 or stride == 0:
            continue
        if stride <= reach and not dims:
            run += (size - 1) * stride
        elif stride < reach or len(dims) == MAX_DIMS:  # too tangled: everything within its reach will do
            run, dims = reach + (size - 1) * stride, []
        else:
            dims.insert(0, (stride, size))
        reach += (size - 1) * stride
    bitmap = ctypes.create_string_buffer(run * math.prod(size for _, size in dims) // 8 + 1)
    into.start, into.span, into.run, into.dims = tensor.data_ptr(), extent(tensor), run, len(dims)
    into.dim, into.was_read = tuple(dims), ctypes.addressof(bitmap)
    return bitmap


@functools.cache
def _stacks() -> torch.Tensor:
    return torch.empty((MAX_THREADS + 1) * STACK_BYTES, dtype=torch.uint8, device="cpu")


@functools.cache
def _module(program: Program, arch: str, tools: toolchain.Toolchain) -> ctypes.CDLL:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise BackendUnavailableError("The simulator needs Linux on x86-64.")
    options, what = [*HOST_OPTIONS, f"-D__{arch}__"], f"{program.entry} for the simulator"
    machine = read_source(f"{SOURCES}.simulator", "scheduler.cpp")
    kernel = (
        read_source(f"{SOURCES}.simulator", "builtins.h")
        + program.with_prelude()
        + f'extern "C" void sim_kernel(const char* arguments) {{ sim::call({program.entry}, arguments); }}\n'
    )
    machine_key = "\n".join([tools.version, *options, machine])

    def build() -> bytes:
        objects = [
            cache.fetch(machine_key, lambda: tools.compile(options, machine.encode(), "the simulator")),
            tools.compile([*options, *KERNEL_OPTIONS], kernel.encode(), what),
        ]
        return tools.link(["-Bsymbolic"], objects, what)

    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(cache.fetch("\n".join([machine_key, *KERNEL_OPTIONS, kernel]), build))
        file.flush()
        return ctypes.CDLL(file.name)
