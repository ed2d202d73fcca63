"""Builds a program for the host, and runs it lane by lane. csrc_hip/simulator/scheduler.cpp says how."""

import ctypes
import functools
import math
import platform
import tempfile
from collections.abc import Callable
from ctypes import POINTER, c_char, c_char_p, c_uint64, c_void_p

import torch

from gemmcore import BackendUnavailableError, LaunchError
from gemmcore.backends.rocm import archs
from gemmcore.backends.rocm.runtime import toolchain
from gemmcore.backends.rocm.runtime.program import MAX_THREADS, SOURCES, Argument, Grid, Program
from gemmcore.backends.rocm.runtime.tensors import MAX_DIMS, reachable, runs
from gemmcore.jit import cache, read_source
from gemmcore.plugin import extent, fork_safe_lock
from gemmcore.testing import SimulatedLaunch, Traffic, current_simulation

# Not a power of two, or the lanes' stacks would all compete for the same few cache lines.
STACK_BYTES = 64 * 1024 + 1088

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

_lock = fork_safe_lock()


class _Tensor(ctypes.Structure):
    """`sim::Tensor` of csrc_hip/simulator/machine.h, as `_Launch` is `sim::Launch`."""

    _fields_ = (
        *((name, c_uint64) for name in ("start", "span", "run", "dims")),
        ("dim", c_uint64 * 2 * MAX_DIMS),
        ("was_read", c_void_p),
        *((name, c_uint64) for name in ("read", "read_again", "written")),
        ("name", c_char_p),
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
        simulation, given = current_simulation(), reachable(program, arguments)
        tensors = (_Tensor * len(given))()
        bitmaps = [_describe(*each, into) for each, into in zip(given, tensors, strict=True)]
        with _lock:
            seed = simulation.chance.getrandbits(63)
            generator = torch.Generator().manual_seed(seed)
            order = torch.randperm(math.prod(grid), generator=generator, device="cpu")
            described = _Launch(
                arguments=program.pack(arguments),
                tensors=tensors,
                tensor_count=len(tensors),
                grid=grid,
                threads=program.threads,
                order=order.data_ptr(),
                seed=seed,
                stacks=_stacks().data_ptr(),
                stack_bytes=STACK_BYTES,
                counts_banks=simulation.counts_banks,
            )
            module.sim_launch(ctypes.byref(described))
        del bitmaps
        if described.fault:
            raise LaunchError(f"the simulator stopped {program.entry} {described.fault.decode()}")
        traffic = tuple(Traffic(each.start, each.read, each.read_again, each.written) for each in tensors)
        conflicts = described.bank_conflicts if simulation.counts_banks else None
        simulation.launches.append(SimulatedLaunch(program.entry, traffic, conflicts))

    return launch


def _describe(name: str, tensor: torch.Tensor, into: _Tensor) -> ctypes.Array[c_char]:
    """Fills in a `_Tensor`. Returns its bitmap of the bytes read, which must outlive the launch."""
    if not tensor.is_cpu:
        raise LaunchError(f"{name} is on {tensor.device}; the simulator takes only CPU tensors")
    run, dims = runs(tensor)
    bitmap = ctypes.create_string_buffer(run * math.prod(size for _, size in dims) // 8 + 1)
    into.start, into.span, into.run, into.dims = tensor.data_ptr(), extent(tensor), run, len(dims)
    into.dim, into.was_read, into.name = tuple(dims), ctypes.addressof(bitmap), name.encode()
    return bitmap


@functools.cache
def _stacks() -> torch.Tensor:
    return torch.empty((MAX_THREADS + 1) * STACK_BYTES, dtype=torch.uint8, device="cpu")


@functools.cache
def _module(program: Program, arch: str, tools: toolchain.Toolchain) -> ctypes.CDLL:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise BackendUnavailableError("The simulator needs Linux on x86-64.")
    options = [*HOST_OPTIONS, *archs.defines(arch)]
    # A plugin may ask for the GPU compiler's own define. Without it, like architectures share a build.
    options += [f"-D__{arch}__"] * (f"__{arch}__" in program.source)
    what = f"{program.entry} for the simulator"
    machine = read_source(SOURCES, "simulator/scheduler.cpp")
    kernel = (
        read_source(SOURCES, "simulator/builtins.h")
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
