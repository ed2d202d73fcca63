"""Eight processes need one kernel, and one is killed while it compiles. test_known_faults.py starts this."""

import multiprocessing
import signal

from gemmcore.backends.cuda.kernels import floor
from gemmcore.backends.cuda.runtime import compiler
from gemmcore.jit import cache

KEY = compiler.code(floor.PROGRAM, "sm_90").key
context = multiprocessing.get_context("fork")  # so that torch is imported once


def compile_cubin():
    return compiler.compile_cubin(floor.PROGRAM, "sm_90")[0]


def fetch(compile=compile_cubin):
    assert cache.fetch(KEY, compile).startswith(b"\x7fELF")


def compile_for_ever():
    compiling.set()
    while True:
        compile_cubin()


compiler.nvrtc()
compiling = context.Event()
victim = context.Process(target=fetch, args=(compile_for_ever,), daemon=True)
others = [context.Process(target=fetch) for _ in range(7)]
victim.start()
assert compiling.wait(120)
for each in others:
    each.start()
victim.kill()
for each in (victim, *others):
    each.join()
assert [each.exitcode for each in (victim, *others)] == [-signal.SIGKILL] + [0] * 7

(entry,) = cache.directory().iterdir()
whole = entry.read_bytes()
entry.write_bytes(whole[:-100])
fetch()
assert entry.read_bytes() == whole
