"""Random valid specs: shapes, strides, offsets, formats and options."""

import math

import torch.nn.functional as F
from hypothesis import strategies as st

import gemmcore
from gemmcore import Bound, Operand, Problem, Quantized
from gemmcore._formats import (
    DTYPES,
    FLOATS,
    QUANTIZED,
    ROUNDINGS,
    SCALINGS,
    VALID_FORMATS,
    bias_formats,
    can_be_dense,
)
from gemmcore._problem import Fusion
from gemmcore.testing import make_spec
from gemmcore.testing._buffers import poison

# One of each, as a function costs a compilation for every config.
EPILOGUE = gemmcore.elementwise(lambda total, y: F.silu(total) + y).expression
OPERAND = gemmcore.elementwise(lambda x, y: x - y + 1).expression

DENSE_ROWS = [row for row in VALID_FORMATS if can_be_dense(row)]
# Those that a kernel of ours takes.
SERVED_ROWS = sorted(
    {
        row
        for name, each in gemmcore.kernels().items()
        if name != "torch.matmul"
        for row in each.support.formats
    }
)


def rarely(draw, one_in):
    return draw(st.sampled_from([False] * (one_in - 1) + [True]))


def size(draw, bits):
    """Even in its logarithm; often a round one, or next to one."""
    plain = round(2 ** (draw(st.integers(0, 16 * bits)) / 16))
    step, offset = draw(
        st.sampled_from([(16, 0)] * 5 + [(8, 0), (128, 0), (1, 0), (1, 0), (16, 1), (16, -1)])
    )
    return 0 if rarely(draw, 60) else plain + -plain % step + offset


@st.composite
def problems(draw, bits, functions):
    """In plain layouts. M, N and K reach 2 to the power of their `bits`."""
    a, b, out = row = draw(
        st.sampled_from(draw(st.sampled_from([SERVED_ROWS, SERVED_ROWS, DENSE_ROWS, VALID_FORMATS])))
    )
    dense = can_be_dense(row) and (a != "int8" or out == "int32" or draw(st.booleans()))
    m = draw(st.integers(1, 16)) if rarely(draw, 3) else size(draw, bits[0])
    n, k = size(draw, bits[1]), size(draw, bits[2])
    batch = tuple(draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))) if rarely(draw, 5) else ()
    m, n = (math.ceil(each / math.prod(batch)) for each in (m, n))
    fields = {
        "m": m,
        "n": n,
        "k": k + -k % 32 if "mxfp4" in row else k,
        "batch": batch,
        "out": Operand(format=out),
    }
    for role, name in (("a", a), ("b", b)):
        scale = None if dense or name not in SCALINGS else draw(st.sampled_from(SCALINGS[name]))
        fields[role] = Operand(format=name, scale=scale)
    if not dense and a in QUANTIZED and draw(st.booleans()):
        fields |= {"a": Operand(format=draw(st.sampled_from(FLOATS))), "quantize_a": a}
        fields["rounding"] = draw(st.sampled_from(ROUNDINGS)) if a == "mxfp4" else "even"
    if draw(st.booleans()):
        name = draw(st.sampled_from([out, *bias_formats(out)]))
        fields["bias"] = Operand(format=name, layout="packed" if rarely(draw, 4) else "vector")
    if functions and out != "int32" and rarely(draw, 6):
        name = draw(st.sampled_from([out, out, *FLOATS]))
        fields["epilogue"] = Fusion(expression=EPILOGUE, tensors=(Operand(format=name),))
    for role in "ab" * (functions and dense and a in FLOATS):
        if rarely(draw, 12):
            fields[f"fused_{role}"] = Fusion(expression=OPERAND, tensors=(fields[role],) * 2)
    fields["fp16_sums"] = row[:2] == ("fp16", "fp16") and rarely(draw, 4)
    option = draw(st.sampled_from([None] * 6 + ["split_k", "batch_invariant"] + ["ready_rows"] * (not batch)))
    if option:
        fields[option] = option == "batch_invariant" or draw(
            st.integers(1, 12 if option == "split_k" else 300)
        )
    return Problem(**fields)


def moved(draw, tensor, role):
    """The same values, with other strides and at another offset, among NaN."""
    kind = draw(st.sampled_from(["as it is"] * 6 + ["aligned gaps"] * 3 + ["any gaps", "any order"]))
    if kind == "as it is":
        return tensor
    order, unit = list(range(tensor.dim())), 16 // tensor.itemsize if kind == "aligned gaps" else 1
    step, strides = 1, [0] * tensor.dim()
    if kind == "any order":
        order, step, unit = (
            draw(st.permutations(order)),
            draw(st.sampled_from([1, 1, 1, 2])),
            draw(st.sampled_from([1, 16])),
        )
    for dim in reversed(order):
        strides[dim] = step
        step = (math.ceil(step * max(1, tensor.shape[dim]) / unit) + draw(st.integers(0, 3))) * unit
    offset = 64 + unit * draw(st.integers(0, 7))
    buffer = poison(tensor.new_empty(offset + step + 64), role)
    return buffer.as_strided(tensor.shape, strides, offset).copy_(tensor)


@st.composite
def specs(draw, device, bits, functions=True):
    """A spec, and whether its result is exact."""
    problem, data = draw(problems(bits, functions)), draw(st.sampled_from(["integers", "normal"]))
    spec = make_spec(problem, device, draw(st.integers(0, 999)), data=data)
    changes = {}
    for role in ("a", "b", "bias", "out", "epilogue"):
        operand = getattr(spec, role)
        if (
            problem.batch
            and role != "out"
            and operand is not None
            and len(operand.shape) > 2
            and rarely(draw, 4)
        ):
            operand = (
                operand[0]
                if role != "b" or "a" not in changes or changes["a"].shape == spec.a.shape
                else operand
            )
        if isinstance(operand, Quantized):
            parts = moved(draw, operand.data, role), moved(draw, operand.scale, f"{role}.scale")
            operand = Quantized(*parts, operand.format)
        elif isinstance(operand, Bound):
            operand = operand.function.bind(*(moved(draw, each, f"{role}.0") for each in operand.tensors))
        elif operand is not None:
            operand = moved(draw, operand, role)
        changes[role] = operand
    if not problem.fused_b and rarely(draw, 3):
        changes["b"] = gemmcore.prepare(changes["b"], many_tokens=draw(st.booleans()))
    if draw(st.booleans()):
        changes |= {"out": None, "out_dtype": DTYPES[problem.out.format]}
    return spec.replace(**changes), data == "integers" and not (problem.fused_a or problem.fused_b)
