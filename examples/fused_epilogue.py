"""What bias + silu + residual costs: fused, in eager torch, and under torch.compile. Needs a GPU."""

import statistics

import torch
import torch.nn.functional as F

import gemmcore
from gemmcore import GemmSpec, Problem
from gemmcore.bench.suites import SUITES
from gemmcore.bench.timing import device_times, rotation
from gemmcore.testing import check_result

EPILOGUE = gemmcore.elementwise(lambda total, residual: F.silu(total) + residual)


def eager(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
    return F.silu(F.linear(x, weight, bias)) + residual


compiled = torch.compile(eager, dynamic=True)


def times(problem: Problem) -> dict[str, float]:
    m, n, k = problem.m, problem.n, problem.k
    x, weight, bias, residual = (
        torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in ((m, k), (n, k), (n,), (m, n))
    )
    weights = rotation(weight)
    fused = [GemmSpec(x, each, bias, epilogue=EPILOGUE.bind(residual)) for each in weights]
    check_result(gemmcore.run(fused[0]), fused[0])
    calls = {
        "plain": lambda index: gemmcore.linear(x, weights[index]),
        "fused": lambda index: gemmcore.run(fused[index]),
        "eager": lambda index: eager(x, fused[index].b, bias, residual),
        "compiled": lambda index: compiled(x, fused[index].b, bias, residual),
    }
    return device_times(calls, len(weights), x.device)


def main() -> None:
    print(f"On {torch.cuda.get_device_name()}, as multiples of gemmcore's time with no bias and no epilogue:")
    for suite in ("decode", "large"):
        rows = [times(problem) for problem in SUITES[suite]]
        for name in ("fused", "eager", "compiled"):
            ratios = [row[name] / row["plain"] for row in rows]
            each = " ".join(f"{ratio:.3f}" for ratio in ratios)
            print(f"{suite:7}{name:9} geometric mean {statistics.geometric_mean(ratios):.3f}; {each}")


if __name__ == "__main__":
    main()
