"""One of each thing that users store, made with public names only, and what a user sees in it."""

import contextlib
import dataclasses
import functools
import time

import pydantic
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map

import gemmcore
import gemmcore.testing
from gemmcore import Access, GemmSpec, Kernel, Support, Verified
from gemmcore.backends import rocm

M, N, K = 3, 16, 256
BF16 = ("bf16", "bf16", "bf16")
SCHEMES = {
    "mxfp4": ("mxfp4", None),
    "fp8-tensor": ("fp8_e4m3", "tensor"),
    "fp8-row": ("fp8_e4m3", "row"),
    "fp8-block": ("fp8_e4m3", "block"),
    "fp8-group": ("fp8_e4m3", "group"),
    "fnuz-row": ("fp8_e4m3fnuz", "row"),
    "int8-tensor": ("int8", "tensor"),
    "int8-row": ("int8", "row"),
}
# The arguments of `convert`.
CONVERSIONS = {
    "dense": {"batch_invariant": True},
    "mxfp4": {"format": "mxfp4"},
    "fp8-block": {"format": "fp8_e4m3", "scale": "block"},
    "fnuz-tensor": {"format": "fp8_e4m3fnuz", "scale": "tensor"},
    "w8a8": {"format": "int8", "quantize_a": "int8"},
}


def pattern(*shape):
    """Multiples of 1/4 that owe nothing to a random generator. Each run of 128 has its own magnitude."""
    index = torch.arange(torch.Size(shape).numel())
    return ((index**2 % 251 % 17 - 8) * 2.0 ** (index // 128 % 3 - 2)).reshape(shape).bfloat16()


X, WEIGHT, BIAS, RESIDUAL = pattern(M, K), pattern(N, K), pattern(N), pattern(M, N)


def every_operation(total, residual):
    soft = torch.tanh(total / 64) - torch.sigmoid(-residual) * torch.exp(residual / 4)
    gated = F.silu(residual) + F.gelu(residual) + F.gelu(residual, approximate="tanh")
    return torch.minimum(F.relu(total), gated * 64) + soft


TAIL = gemmcore.elementwise(every_operation)
GATED = gemmcore.elementwise(lambda gate, up: F.relu(gate) * up)


def multiply(spec, out):
    out.copy_(spec.a.float() @ spec.b.float().T)


def build(problem, target):
    return multiply


def build_slow(problem, target):
    return lambda spec, out: (time.sleep(0.002), multiply(spec, out))


def kernel(name, build=build, priority=100, **support):
    support = Support(**{"archs": ("cpu",), "formats": (BF16,)} | support)
    return Kernel(name, support, build, priority, verified=(Verified("cpu", "hardware"),))


@contextlib.contextmanager
def offering(*kernels):
    class Plugin:
        @gemmcore.hookimpl
        def gemmcore_kernels(self):
            return kernels

    gemmcore.register(plugin := Plugin())
    try:
        yield
    finally:
        gemmcore.unregister(plugin)


def wanting(layout):
    """Within it, `prepare` repacks weights on the CPU as it does for the kernels of that layout."""
    formats = BF16, ("bf16", "mxfp4", "bf16")
    return offering(kernel("acme.repacked", formats=formats, b=Access(layouts=("packed", layout))))


def slow_kernel():
    """Within it, a tuning file is the only reason to choose torch.matmul."""
    return offering(kernel("acme.slow", build_slow))


def quantized():
    return {name: gemmcore.quantize(WEIGHT, format, scale=scale) for name, (format, scale) in SCHEMES.items()}


def repacked():
    mxfp4 = gemmcore.quantize(WEIGHT, "mxfp4")
    with gemmcore.testing.simulate("gfx942"):
        found = {"shuffled": gemmcore.prepare(mxfp4)}
    with wanting("shuffled"):
        found["shuffled-dense"] = gemmcore.prepare(WEIGHT, many_tokens=True)
    with wanting("fragments"):
        found["fragments"] = gemmcore.prepare(mxfp4)
    assert all(name.startswith(GemmSpec(X, each).problem.b.layout) for name, each in found.items())
    return found


def model(conversion, filled=True):
    layer = torch.nn.Linear(K, N, dtype=torch.bfloat16)
    layer.load_state_dict({"weight": WEIGHT * filled, "bias": BIAS * filled})
    return gemmcore.nn.convert(torch.nn.Sequential(layer, torch.nn.Identity()), **CONVERSIONS[conversion])


def specs():
    flags = torch.ones(2, dtype=torch.int32)
    return {
        "plain": GemmSpec(X, WEIGHT, BIAS, out_dtype=torch.float32, batch_invariant=True),
        "strided": GemmSpec(X.half().expand(2, M, K), WEIGHT.half().T.contiguous().T, split_k=2),
        "quantised": GemmSpec(X, quantized()["fp8-block"], quantize_a="fp8_e4m3"),
        "w4a4": GemmSpec(X, quantized()["mxfp4"], quantize_a="mxfp4", rounding="floor"),
        "fused": GemmSpec(GATED.bind(X, X), WEIGHT, BIAS, epilogue=TAIL.bind(RESIDUAL)),
        "streamed": GemmSpec(X, WEIGHT, ready=gemmcore.Ready(flags, 2, 1)),
    }


def problems():
    found = specs() | {name: GemmSpec(X, each) for name, each in repacked().items()}
    return {name: spec.problem for name, spec in found.items()}


def pickled():
    """By name. Each is stored with `torch.save`, and with `pickle` if torch allows."""
    problem, support = problems()["fused"], gemmcore.kernels()["rocm.mxfp4"].support
    explanation = gemmcore.explain(problem, "sm_90")
    traffic = gemmcore.testing.Traffic(4096, 64, 16, 0)
    errors = (getattr(gemmcore, name) for name in gemmcore.__all__ if name.endswith(("Error", "Warning")))
    with gemmcore.testing.simulate("gfx950") as simulation:
        simulated_model = model("mxfp4")
    return {
        **{f"quantized-{name}": each for name, each in quantized().items()},
        **{f"prepared-{name}": each for name, each in repacked().items()},
        **{f"model-{name}": model(name) for name in CONVERSIONS},
        "model-repacked": simulated_model,
        "prepared-dense": gemmcore.prepare(WEIGHT),
        "prepared-fp8": gemmcore.prepare(quantized()["fp8-block"]),
        "parameter": model("mxfp4")[0].weight,
        "specs": specs(),
        "plan-dense": gemmcore.plan(GemmSpec(X, WEIGHT, BIAS, epilogue=TAIL.bind(RESIDUAL))),
        "plan-w8a8": gemmcore.plan(GemmSpec(X, gemmcore.prepare(quantized()["int8-row"]), quantize_a="int8")),
        "problems": problems(),
        "descriptions": [support, support.m, support.b, problem.b, gemmcore.Target.preset("gfx942")],
        "explanation": explanation,
        "kernel": kernel("acme.gemm"),
        "elementwise": [TAIL, GATED.bind(X, X), gemmcore.Ready(torch.ones(1, dtype=torch.int32), 4)],
        "errors": [*(error("why") for error in errors), gemmcore.UnsupportedError("why", explanation)],
        "testing": [
            gemmcore.testing.Outcome("sizes", "failed", "why"),
            gemmcore.testing.SimulatedLaunch("entry", (traffic,), 2),
            gemmcore.testing.ConformanceError("why"),
            simulation,
        ],
        "program": rocm.Program("source", "entry", 64, "P{iq}"),
        "partial": functools.partial(gemmcore.linear, weight=WEIGHT),
    }


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def exportable():
    """Modules of X, by name."""

    def by(weight, **options):
        return Calling(lambda x: gemmcore.run(GemmSpec(x, weight, BIAS, **options)))

    def round_trips(x):
        schemes = SCHEMES.values()
        return [gemmcore.dequantize(gemmcore.quantize(x, format, scale=scale)) for format, scale in schemes]

    weights = quantized()
    return {
        "dense": by(WEIGHT, out_dtype=torch.float32, batch_invariant=True),
        "quantized": Calling(lambda x: [gemmcore.linear(x, each) for each in weights.values()]),
        "w4a4": by(gemmcore.prepare(weights["mxfp4"]), quantize_a="mxfp4", rounding="rceil"),
        "epilogue": by(WEIGHT, epilogue=TAIL.bind(RESIDUAL)),
        "fused-operand": Calling(lambda x: gemmcore.linear(GATED.bind(x, x), WEIGHT)),
        "round-trips": Calling(round_trips),
        **{name: by(each) for name, each in repacked().items()},
        **{f"model-{name}": model(name) for name in ("dense", "mxfp4", "w8a8")},
    }


@torch.no_grad()
def seen(value):
    """What a user can get out of a value, as tensors and plain data. Products are under "product"."""
    match value:
        case gemmcore.Quantized():
            parts = {"data": value.data.view(torch.uint8), "scale": value.scale, "scaling": value.scaling}
            return parts | _matrix(value)
        case gemmcore.Prepared():
            return {"dtype": str(value.dtype)} | _matrix(value)
        case gemmcore.nn.Linear():
            weight = getattr(value.weight, "prepared", value.weight)
            options = {name: getattr(value, name) for name in ("format", "quantize_a", "batch_invariant")}
            return {"weight": seen(weight), "state": seen(value.state_dict())} | options
        case torch.nn.Sequential():
            return {"layer": seen(value[0]), "product": value(X)}
        case torch.Tensor():
            return {"dtype": str(value.dtype), "values": value.float() + 0}
        case GemmSpec():
            return {"problem": seen(value.problem), "product": gemmcore.run(value)}
        case gemmcore.Plan():
            return {"kernel": value.kernel, "product": value(X)}
        case functools.partial():
            return {"product": value(X)}
        case gemmcore.Elementwise():
            return {"product": gemmcore.run(GemmSpec(X, WEIGHT, epilogue=value.bind(RESIDUAL)))}
        case gemmcore.Bound():
            return {"product": gemmcore.linear(value, WEIGHT), "tensors": seen(value.tensors)}
        case Exception():
            return {"type": type(value).__name__, "text": str(value)} | seen(vars(value))
        case pydantic.BaseModel():
            return {name: seen(getattr(value, name)) for name in type(value).model_fields}
        case _ if dataclasses.is_dataclass(value):
            return {field.name: seen(getattr(value, field.name)) for field in dataclasses.fields(value)}
        case gemmcore.Ready():
            return seen(value._asdict())
        case dict():
            return {name: seen(each) for name, each in value.items()}
        case list() | tuple():
            return [seen(each) for each in value]
    return value if isinstance(value, str | int | float | None) else type(value).__name__


def _matrix(weight):
    values = {"values": gemmcore.dequantize(weight), "product": gemmcore.linear(X, weight, BIAS)}
    return {"format": weight.format, "shape": list(weight.shape)} | values


def compact(results):
    """Equal tensors as one, which a file then holds once."""
    known = {}

    def shared(each):
        if not isinstance(each, torch.Tensor):
            return each
        return known.setdefault((each.dtype, repr(each.tolist())), each.clone())

    return tree_map(shared, results)
