"""What a kernel must pass before it is timed."""

import gemmcore
from gemmcore import GemmSpec
from gemmcore.testing import check_result, make_spec


def checked_error(spec: GemmSpec) -> float:
    """Raise `ConformanceError` unless the kernel is right; return its worst error as a share of the bound.

    At a large K the bound can hide a few lost products. So the same problem also runs on small integers,
    whose sums are exact, into an `out` full of NaN, which no earlier result can have filled.
    """
    error = check_result(gemmcore.run(spec), spec)
    exact = make_spec(spec.problem, spec.a.device, data="integers", guard_bytes=0).replace(kernel=spec.kernel)
    check_result(gemmcore.run(exact), exact, exact=True)
    return error
