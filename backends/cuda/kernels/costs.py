"""What the estimates of time share: the hardware's rates, and how limits combine. All times are in µs.

The constants for sm_90, here and in each kernel's module, are fitted to measurements on an H100. Those for
the other architectures are guesses from their rated peaks. They only choose among kernels that are all right.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from gemmcore import Operand, Problem, Target
from gemmcore.backends.cuda.kernels.scheme import BYTES, Scheme
from gemmcore.formats._names import DTYPES, values_per_element

Order = TypeVar("Order")

INVARIANT_TOKENS = (1, 32, 2048)  # at which the one order of a batch-invariant sum should be quick
BAND_ROWS = 2048  # of a band of tiles: about the side of the square that the chip works on at one time


class Rates(NamedTuple):
    """In a µs: bytes of memory, and for each multiprocessor 16-bit multiply-adds with fp32 sums."""

    memory: float
    mma: float
    """By mma.sync, in our best tile."""
    library: float


RATES = {
    "sm_75": Rates(0.28e6, 0.45e6, 0.55e6),
    "sm_80": Rates(1.7e6, 1.15e6, 1.25e6),
    "sm_86": Rates(0.62e6, 0.72e6, 0.75e6),
    "sm_89": Rates(0.78e6, 0.9e6, 0.95e6),
    "sm_90": Rates(3.05e6, 1.75e6, 2.85e6),
    "sm_120": Rates(1.6e6, 0.6e6, 0.63e6),
}
LATER = Rates(7e6, 1.8e6, 5e6)  # sm_100, whose best instructions only the library has


class Work(NamedTuple):
    """All of a problem that an estimate needs."""

    batch: int
    m: int
    n: int
    k: int
    a_bytes: float
    b_bytes: float
    result_bytes: int
    """Of one value."""

    @classmethod
    def of(cls, problem: Problem) -> "Work":
        scheme = Scheme.of(problem)
        sizes = BYTES[scheme.a], BYTES[scheme.b], itemsize(problem.out)
        return cls(math.prod(problem.batch), problem.m, problem.n, problem.k, *sizes)

    def memory_us(self, target: Target) -> float:
        """Each operand read once, and the result written."""
        moved = (self.m * self.a_bytes + self.n * self.b_bytes) * self.k + self.m * self.n * self.result_bytes
        return self.batch * moved / rates(target).memory


def best_fixed_order(orders: Iterable[Order], work: Work, time: Callable[[Work, Order], float]) -> Order:
    """Of the ways to add up K, the one for every M: by the geometric mean of a few."""
    sizes = [work._replace(batch=1, m=m) for m in INVARIANT_TOKENS]
    return min(orders, key=lambda order: math.prod(time(each, order) for each in sizes))


def rates(target: Target) -> Rates:
    return RATES.get(target.arch, LATER)


def itemsize(operand: Operand) -> int:
    return DTYPES[operand.format].itemsize


def line_alignment(operand: Operand, row_length: int) -> int:
    """Of each contiguous row or column; 0 if it has none."""
    if operand.layout == "packed":
        return math.gcd(
            operand.alignment, row_length * itemsize(operand) // values_per_element(operand.format)
        )
    return 0 if operand.layout == "strided" else operand.alignment


def overlapped(*times: float) -> float:
    """The longest, and more where others come near it: what goes on at once still gets in the way."""
    return float(sum(time**3.2 for time in times) ** (1 / 3.2))
