from pathlib import Path

import pytest
import torch

from gemmcore import Kernel, Support, Verified
from gemmcore._problem.target import presets

ROOT = Path(__file__).parent.parent
BF16 = ("bf16", "bf16", "bf16")
EXHAUSTIVE = pytest.mark.exhaustive


def padded(matrix):
    """By 256 bytes of NaN to a row."""
    extra = 256 // matrix.itemsize
    return matrix.new_full((len(matrix), matrix.shape[1] + extra), torch.nan)[:, :-extra].copy_(matrix)


def integers(*shape, dtype=torch.bfloat16, device="cpu"):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-8, 9, shape, generator=generator).to(device, dtype)


def multiply(spec, out):
    bias = 0 if spec.bias is None else spec.bias.float()
    out.copy_(spec.a.float() @ spec.b.float().mT + bias)


def cpu_kernel(name="acme.gemm", launch=multiply, priority=100, *, build=None, options=None, **support):
    support = Support(**{"archs": ("cpu",), "formats": (BF16,)} | support)
    # The claim spares it the first-use check, which has tests of its own.
    options = {"verified": (Verified("cpu", "hardware"),)} | (options or {})
    return Kernel(name, support, build or (lambda problem, target: launch), priority, **options)


def sampled(cases, *kept):
    """Parameters of which all but the kept ones are marked `exhaustive`."""
    cases = list(cases)
    assert all(each in cases for each in kept), kept
    return [
        pytest.param(*(each if isinstance(each, tuple) else [each]), marks=[] if each in kept else EXHAUSTIVE)
        for each in cases
    ]


ARCHS = [name for name, target in presets().items() if name == target.arch]
PACKINGS = ("fragments", "shuffled")  # of MXFP4
