"""One way to compile, load and launch, on a GPU or in the simulator."""

import functools
from collections.abc import Callable, Sequence

from gemmcore import SpecError, Target
from gemmcore.backends.rocm.runtime import compiler, toolchain
from gemmcore.backends.rocm.runtime import hip as runtime
from gemmcore.backends.rocm.runtime.program import Program
from gemmcore.jit import ahead

MAX_GRID_YZ = 2**16


def check_available() -> str:
    """Returns the HIP compiler's version, or raises `BackendUnavailableError`: give it to a `Kernel`."""
    return toolchain.find().version


def launcher(program: Program, target: Target, grid: Sequence[int]) -> Callable[..., None]:
    """Compiles a program, and returns a function that launches that grid on the device that is current now.

    With named fields the function takes their packed bytes, and then whatever holds the memory that they
    point to: tensors, `Quantized`s, or the `GemmSpec` for all of its inputs. With letters it takes a value
    for each, and for a pointer the tensor itself or None. The simulator allows no access to anything else.
    """
    if not 1 <= len(grid) <= 3 or min(grid) < 1:
        raise SpecError(f"grid is {grid}; HIP takes one to three sizes, each of 1 or more")
    x, y, z = (*grid, 1, 1)[:3]
    if x * program.threads >= 2**32 or max(y, z) > MAX_GRID_YZ:
        raise SpecError(
            f"grid is {grid}; HIP takes fewer than 2^32 threads along x, "
            f"and {MAX_GRID_YZ} workgroups along y and z"
        )
    if (jobs := ahead.jobs.get()) is not None:
        jobs[program] = functools.partial(compiler.code_object, program, target.arch)
        return ahead.no_launch
    code_object = _code_object(program, target.arch, toolchain.find())  # even to simulate it
    if target.simulated:
        from gemmcore.backends.rocm.runtime import simulator

        return simulator.launcher(program, target.arch, (x, y, z))
    return runtime.launcher(program, code_object, (x, y, z))


@functools.cache
def _code_object(program: Program, arch: str, tools: toolchain.Toolchain) -> bytes:
    return compiler.code_object(program, arch)
