"""What the CUDA kernels' estimates share: a problem's size, and how limits combine. Times are in µs."""

import math
import statistics
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from gemmcore import Operand, Problem, Target
from gemmcore.backends.cuda.archs import Rates, architecture
from gemmcore.backends.cuda.kernels.scheme import Scheme
from gemmcore.formats import named
from gemmcore.plugin import token_bucket

Config = TypeVar("Config")
Order = TypeVar("Order")

PLANS_KEPT = 4096  # by each kernel, as dispatch asks for an estimate, a config and a launch in turn
INVARIANT_TOKENS = (1, 32, 2048)  # at which the one order of a batch-invariant sum should be quick
HOST_LAUNCH_US = 15  # for each further launch of a batch, against one launch of a slower kernel
ROUTING_SKEW = 0.1  # how far the groups of a grouped GEMM differ in size, besides by chance
MAX_NARROW_TOKENS, NARROW_TILES, MAX_NARROW_WAVES = 32, 4, 2  # see `Work.suited`
OVERLAP_NORM = 3.2  # 1 would add times up, and infinity take only the longest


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
    groups: int = 0

    @classmethod
    def of(cls, problem: Problem) -> "Work":
        """M is rounded up to its bucket, so that `warm_up` can meet every config."""
        scheme = Scheme.of(problem)
        weights = scheme.weights
        b_bytes = weights.bytes + (weights.scale_bytes / weights.group if weights.group else 0)
        sizes = scheme.activations.bytes, b_bytes, itemsize(problem.out)
        return cls(
            math.prod(problem.batch),
            token_bucket(problem.m),
            problem.n,
            problem.k,
            *sizes,
            problem.groups or 0,
        )

    def token_tiles(self, tokens: int) -> float:
        """How many tiles of so many tokens one member needs. For groups, that is what to expect."""
        if not self.groups:
            return math.ceil(self.m / tokens)
        mean = self.m / self.groups
        spread = math.sqrt(mean) + ROUTING_SKEW * mean
        if spread > tokens:
            return self.groups * (mean / tokens + 0.5)
        sizes, most = statistics.NormalDist(mean, spread), math.ceil((mean + 4 * spread) / tokens)
        return self.weights + self.groups * sum(1 - sizes.cdf(full * tokens + 0.5) for full in range(1, most))

    def suited(
        self, configs: list[Config], extents: Callable[[Config], tuple[int, int]], target: Target
    ) -> list[Config]:
        """Those that are worth an estimate, or else all. `extents` gives a tile's tokens and its rows of b.

        A wide tile must be over half full. A narrow one is for few tokens, or for filling idle SMs.
        """

        def suits(tokens: int, rows: int) -> bool:
            if tokens > MAX_NARROW_TOKENS:
                return tokens < 2 * self.m
            waves = self.m * self.n / (tokens * rows * target.multiprocessors)
            return self.m <= NARROW_TILES * tokens or waves <= MAX_NARROW_WAVES

        if self.groups:
            return configs
        return [each for each in configs if suits(*extents(each))] or configs

    @property
    def weights(self) -> float:
        """How many matrices of b one member reads."""
        return self.groups * (1 - (1 - 1 / self.groups) ** self.m) if self.groups else 1

    def memory_us(self, target: Target) -> float:
        """The time to read each operand once, and to write the result."""
        read = (self.m * self.a_bytes + self.weights * self.n * self.b_bytes) * self.k
        return self.batch * (read + self.m * self.n * self.result_bytes) / rates(target).memory


def launches_us(problem: Problem, dims: int, each_us: float) -> float:
    """The time of a batch, where one launch takes only its last `dims` dimensions."""
    launches = math.prod(problem.batch[: max(0, len(problem.batch) - dims)])
    return launches * each_us + max(0, launches - 1) * HOST_LAUNCH_US


def best_fixed_order(orders: Iterable[Order], work: Work, time: Callable[[Work, Order], float]) -> Order:
    """The one way to add up K for every M: that with the least geometric mean of a few times."""
    sizes = [work._replace(batch=1, m=m) for m in INVARIANT_TOKENS]
    return min(orders, key=lambda order: math.prod(time(each, order) for each in sizes))


def rates(target: Target) -> Rates:
    return architecture(target).rates


def itemsize(operand: Operand) -> int:
    return named(operand.format).dtype.itemsize


def line_alignment(operand: Operand, row_length: int) -> int:
    """The alignment in bytes of each contiguous row or column; 0 if it has none."""
    if operand.layout == "packed":
        return math.gcd(
            operand.alignment, row_length * itemsize(operand) // named(operand.format).values_per_element
        )
    return 0 if operand.layout == "strided" else operand.alignment


def overlapped(*times: float) -> float:
    """The longest, and more where others come near it: what goes on at once still gets in the way."""
    return float(sum([time**OVERLAP_NORM for time in times]) ** (1 / OVERLAP_NORM))
