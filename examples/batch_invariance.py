"""What `batch_invariant=True` costs: its time as a multiple of the usual call's. Needs a GPU."""

import statistics

import torch

import gemmcore
from gemmcore import Problem
from gemmcore.bench.compare import running, timed_spec
from gemmcore.bench.suites import SUITES
from gemmcore.bench.timing import device_times, rotation
from gemmcore.testing import check_result


def cost(problem: Problem) -> float:
    spec = timed_spec(problem, torch.device("cuda", 0))
    weights = [gemmcore.prepare(each) for each in rotation(spec.b)]
    specs = {flag: [spec.replace(b=each, batch_invariant=flag) for each in weights] for flag in (False, True)}
    check_result(gemmcore.run(specs[True][0]), spec)
    times = device_times({flag: running(each) for flag, each in specs.items()}, len(weights), spec.a.device)
    return times[True] / times[False]


def main() -> None:
    print(f"On {torch.cuda.get_device_name()}, with prepared weights:")
    for suite in ("decode", "batch", "large", "narrow", "mxfp4", "large-mxfp4", "fp8-row", "large-fp8"):
        costs = [cost(problem) for problem in SUITES[suite]]
        print(f"{suite:12} geometric mean {statistics.geometric_mean(costs):.2f}, worst {max(costs):.2f}")


if __name__ == "__main__":
    main()
