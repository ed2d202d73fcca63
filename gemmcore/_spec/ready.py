"""Streamed input: rows of `a` that are still arriving when a call starts."""

import math
import time
from typing import Any, NamedTuple

import torch

from gemmcore._base.devices import is_capturing
from gemmcore._base.errors import LaunchError, SpecError
from gemmcore._base.validation import check_memory

MAX_TIMEOUT_S = 60
PRODUCERS_SHARE = 1 / 16  # of the SMs


class Ready(NamedTuple):
    """The flags that say which rows of `a` have arrived, for `GemmSpec(ready=)`."""

    flags: torch.Tensor
    """Contiguous int32, one for each chunk. The producer makes it non-zero once the chunk is written."""
    rows: int
    """The rows of `a` in a chunk, counted over all its leading dimensions."""
    pivot: int = 0
    """The chunk that arrives first. The others are expected in order from there, and round."""
    timeout_s: float = 10
    """How long to wait for each flag."""


def as_ready(given: Any) -> Ready:
    if not (isinstance(given, tuple) and 2 <= len(given) <= 4):
        raise SpecError(f"ready is {given!r:.60}; it must be Ready(flags, rows, pivot=0)")
    return Ready(*given)


def check_ready(ready: Ready, m: int) -> None:
    flags, rows, pivot, timeout_s = ready
    check_memory("ready.flags", flags)
    if type(rows) is not int or not 1 <= rows < 2**31:
        raise SpecError(f"ready.rows is {rows!r:.40}; it must be a positive integer below 2^31")
    chunks = math.ceil(m / rows)
    if flags.dtype != torch.int32 or flags.shape != (chunks,) or not flags.is_contiguous():
        raise SpecError(
            f"ready.flags is {flags.dtype} {list(flags.shape)}; {m} rows in chunks of {rows} "
            f"need a contiguous torch.int32 [{chunks}]"
        )
    if type(pivot) is not int or not 0 <= pivot < max(1, chunks):
        raise SpecError(f"ready.pivot is {pivot!r:.40}; it must be a chunk, 0 to {max(1, chunks) - 1}")
    if type(timeout_s) not in (int, float) or not 0 < timeout_s <= MAX_TIMEOUT_S:
        raise SpecError(
            f"ready.timeout_s is {timeout_s!r:.40}; it must be above 0, and at most {MAX_TIMEOUT_S}"
        )


def consumers(multiprocessors: int) -> int:
    """The number of SMs or CUs that a waiting kernel may take, which leaves room for its producer."""
    return max(1, multiprocessors - math.ceil(multiprocessors * PRODUCERS_SHARE))


def first_tile_row(ready: Ready, tile_rows: int) -> int:
    """Work starts at the first tile that needs nothing from before the pivot."""
    return math.ceil(ready.pivot * ready.rows / tile_rows)


def wait_on_host(ready: Ready) -> None:
    """Block the host until all the flags are set, for a kernel that cannot wait on the device."""
    if is_capturing(ready.flags.device):
        raise LaunchError(
            "no kernel here waits for ready= on the device, so it cannot be captured in a graph"
        )
    fewest, since = math.inf, 0.0
    while not ready.flags.is_meta and (missing := (ready.flags == 0).nonzero().flatten().tolist()):
        if len(missing) < fewest:
            fewest, since = len(missing), time.monotonic()
        if time.monotonic() - since > ready.timeout_s:
            raise LaunchError(f"flag {missing[0]} of ready= did not come within {ready.timeout_s} s")
        time.sleep(1e-4)
