"""Launches a kernel that waits for `ready=` flags, so that their producer keeps room to run.

Such a kernel holds most of the GPU's SMs while it waits. A second one beside it would take the rest, and in a
green context the first already does. Either then goes behind a gate: one thread that waits for all its flags.
"""

import atexit
import functools
import sys
from collections.abc import Callable

import torch

from gemmcore import LaunchError, Ready, Target
from gemmcore.backends.cuda.runtime import driver
from gemmcore.backends.cuda.runtime.launch import Start, launcher
from gemmcore.backends.cuda.runtime.program import Program, include
from gemmcore.jit import POINTER, U32, U64, Struct
from gemmcore.plugin import fork_safe_lock

RULE = (
    "A GEMM traps, and the GPU's context is lost, if a flag of its ready= does not come within timeout_s. "
    "CUDA loads a kernel at its first use (lazy loading), and cannot while a GEMM waits: so run the "
    "producer's kernels, and each GEMM, once before queueing a GEMM that waits for them. In CUDA graphs, let "
    "only one GEMM wait at a time."
)

FLAGS = Struct(flags=POINTER, timeout_ns=U64, count=U32)
GATE = Program(include("ready/gate.cu"), "Gate", 1, FLAGS)

_pack_flags = FLAGS.packer()
_lock = fork_safe_lock()
_waiting: dict[int, tuple[int, torch.cuda.Event]] = {}
"""By device, the stream of the last kernel that waited on its SMs, and an event that follows that kernel."""


def leaving_room(start: Start, target: Target) -> Callable[[bytes, Ready], None]:
    """Wraps the launcher of a kernel that waits for flags. The function also takes the call's `ready`."""
    gate = launcher(GATE, target, (1,))

    def launch(arguments: bytes, ready: Ready) -> None:
        device = torch.cuda.current_device()
        stream, capturing = (
            torch._C._cuda_getCurrentRawStream(device),
            torch.cuda.is_current_stream_capturing(),
        )
        _explain_at_exit(device)
        with _lock:
            if gated := driver.is_green(stream) or (not capturing and _another_waits(device, stream)):
                timeout_ns = int(ready.timeout_s * 1e9)
                gate(_pack_flags(flags=ready.flags.data_ptr(), timeout_ns=timeout_ns, count=len(ready.flags)))
            start(arguments)
            if not (gated or capturing):
                ended = torch.cuda.Event()
                ended.record()
                _waiting[device] = stream, ended

    def explained(arguments: bytes, ready: Ready) -> None:
        try:
            launch(arguments, ready)
        except (LaunchError, torch.AcceleratorError) as error:
            if _has_trapped(torch.cuda.current_device()):
                raise LaunchError(f"{error}\n{RULE}") from error
            raise

    return explained


def _another_waits(device: int, stream: int) -> bool:
    other, ended = _waiting.get(device, (stream, None))
    return other != stream and ended is not None and not ended.query()


def _has_trapped(device: int) -> bool:
    """A trap spoils the context, so that every later call reports it."""
    cuda = driver.binding()
    cuda.cuCtxPushCurrent(driver.primary_context(device))
    (status,) = cuda.cuStreamQuery(0)
    cuda.cuCtxPopCurrent()
    return bool(status == cuda.CUresult.CUDA_ERROR_LAUNCH_FAILED)


@functools.cache
def _explain_at_exit(device: int) -> None:
    """torch reports a trap as an "unspecified launch failure". This puts the likely cause under that.

    The kernel cannot print it: a call to `assert` in it would make the compiler serialise its wgmma.
    """

    @atexit.register
    def explain() -> None:
        if _has_trapped(device):
            print(f"gemmcore: the launch failure may be a timeout of ready=. {RULE}", file=sys.stderr)
