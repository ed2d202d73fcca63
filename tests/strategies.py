"""Random valid specs: shapes, strides, offsets, formats and options.

They come from one generator that hypothesis seeds. With a draw for each choice, half would repeat a problem.
"""

import math

import torch.nn.functional as F
from hypothesis import strategies as st

import gemmcore
from gemmcore import Bound, Operand, Problem, Quantized
from gemmcore._problem.problem import Fusion
from gemmcore._problem.rules import scale_kinds
from gemmcore._reference.buffers import poison
from gemmcore._reference.problems import scalings_of, valid_k
from gemmcore._selection.registry import target_of
from gemmcore.formats import FLOATS, named
from gemmcore.formats._registry import bias_formats, can_be_dense
from gemmcore.plugin import GATINGS
from gemmcore.testing import _routed, make_spec

# One of each, as a function costs a compilation for every config.
EPILOGUE = gemmcore.elementwise(lambda total, y: F.silu(total) + y).expression
OPERAND = gemmcore.elementwise(lambda x, y: x - y + 1).expression


def specs(device, bits, functions=True):
    """Pairs of a spec and whether its result is exact. M, N and K reach 2 to the power of their `bits`."""
    return st.randoms(use_true_random=True).map(lambda chance: random_spec(chance, device, bits, functions))


def random_size(chance, bits):
    """Even in its logarithm; often a round one, or next to one."""
    plain = round(2 ** chance.uniform(0, bits))
    step, offset = chance.choice([(16, 0)] * 7 + [(8, 0), (128, 0), (1, 0), (1, 0), (16, 1), (16, -1)])
    return 0 if chance.random() < 0.01 else plain + -plain % step + offset


def random_problem(chance, target, bits, functions):
    """In plain layouts. The formats and M are those of some kernel, so that each gets its share."""
    support = chance.choice(
        [each.support for each in gemmcore.kernels().values() if each.support.runs_on(target)]
    )
    if (kind := chance.choice([*support.kinds, *["gemm"] * 3 * ("gemm" in support.kinds)])) != "gemm":
        return random_routed_problem(chance, support, kind, bits)
    a, b, out = row = chance.choice(support.formats)
    dense = can_be_dense(row) and (a != "int8" or out == "int32" or chance.random() < 0.3)
    m, n, k = (random_size(chance, each) for each in bits)
    m = m if m <= (support.m.max or m) else chance.randint(1, support.m.max)
    batch = chance.choices([1, 2, 3] * 9 + [0], k=chance.randint(1, 3)) if chance.random() < 0.15 else []
    m, n = (math.ceil(each / max(1, math.prod(batch))) for each in (m, n))
    fields = {
        "m": m,
        "n": n,
        "k": valid_k(k, row),
        "batch": batch,
        "out": Operand(format=out),
    }
    for role, name in (("a", a), ("b", b)):
        taken = support.scalings(role, name) if chance.random() < 0.8 else ()
        scale = None if dense else chance.choice(taken or scalings_of(name) or [None])
        fields[role] = Operand(format=name, scale=scale)
    if not dense and named(a).scalings and chance.random() < 0.4:
        fields |= {"a": Operand(format=chance.choice(FLOATS)), "quantize_a": a}
        fields["a_scale"] = chance.choice(["row", *scale_kinds(a)])
        fields["rounding"] = chance.choice(named(a).roundings or ["even"])
    if chance.random() < 0.5:
        layout = "packed" if chance.random() < 0.25 else "vector"
        fields["bias"] = Operand(format=chance.choice([out, *bias_formats(out)]), layout=layout)
    if functions and out != "int32" and chance.random() < 0.15:
        fields["epilogue"] = Fusion(
            expression=EPILOGUE, tensors=(Operand(format=chance.choice([out, out, *FLOATS])),)
        )
    elif functions and out != "int32" and chance.random() < 0.12:
        fields |= {"epilogue": _routed.swiglu(chance.choice(GATINGS)), "n": n + n % 2}
    for role in "ab" * (functions and dense and a in FLOATS):
        if chance.random() < 0.06:
            fields[f"fused_{role}"] = Fusion(expression=OPERAND, tensors=(fields[role],) * 2)
    fields["fp16_sums"] = row[:2] == ("fp16", "fp16") and chance.random() < 0.25
    options = [{"split_k": chance.randint(1, 12)}, {"batch_invariant": True}]
    options += [] if batch else [{"ready_rows": chance.randint(1, 300)}]
    options = options[:1] if fields.get("a_scale") == "tensor" else options
    return Problem(**fields, **chance.choice(options) if chance.random() < 0.25 else {})


def random_routed_problem(chance, support, kind, bits):
    """A grouped GEMM or a MoE layer. Its experts share the weights that a plain GEMM could have."""
    like, groups = chance.choice(_routed.recipes(support, kind)), round(2 ** chance.uniform(0, bits[0] - 3))
    if like.out.format in FLOATS and (kind == "moe" or chance.random() < 0.3):
        like = like.model_copy(update={"epilogue": chance.choice(_routed.activations(support) or [None])})
    m, n, k = (random_size(chance, each) for each in (bits[0] + 1, bits[1] - 2, bits[2] - 1))
    problem = _routed.shaped(support, like, groups, m, n, k, chance.choice(_routed.TOP_KS))
    if problem.moe:
        types = {"ids": chance.choice(["int32", "int64"]), "weights": chance.choice(FLOATS)}
        problem = problem.replace(moe=problem.moe.replace(**types))
    problem = _routed.with_biases(support, problem) if chance.random() < 0.5 else problem
    return problem.replace(batch_invariant=problem.a_scale != "tensor" and chance.random() < 0.1)


def moved(chance, tensor, role):
    """The same values, maybe with other strides and at another offset, among NaN."""
    kind = chance.choice(["as it is"] * 8 + ["aligned gaps"] * 4 + ["any gaps", "any order"])
    if kind == "as it is":
        return tensor
    order, strides = list(range(tensor.dim())), [0] * tensor.dim()
    step, unit = 1, 16 // tensor.itemsize if kind == "aligned gaps" else 1
    if kind == "any order":
        chance.shuffle(order)
        step, unit = chance.choice([1, 1, 1, 2]), chance.choice([1, 16])
    for dim in reversed(order):
        strides[dim] = step
        step = (math.ceil(step * max(1, tensor.shape[dim]) / unit) + chance.randint(0, 3)) * unit
    offset = 64 + unit * chance.randint(0, 7)
    buffer = poison(tensor.new_empty(offset + step + 64), role)
    return buffer.as_strided(tensor.shape, strides, offset).copy_(tensor)


def random_spec(chance, device, bits, functions):
    problem = random_problem(chance, target_of(device), bits, functions)
    data = chance.choice(["integers", "normal"])
    spec = make_spec(problem, device, chance.getrandbits(31), data=data)
    changes, shared = {}, chance.choice([None, "a", "b"])  # by the members of a batch
    of_experts = ("down", "down_bias", "expert_ids", "expert_weights") if problem.moe else ("offsets",)
    for role in ("a", "b", "bias", "out", "epilogue", *of_experts):
        operand = getattr(spec, role)
        if isinstance(operand, gemmcore.Prepared):
            continue
        if role == shared and problem.batch and problem.batch[0]:
            operand = operand[0]
        if isinstance(operand, Quantized):
            parts = {name: moved(chance, each, f"{role}.{name}") for name, each in operand.parts.items()}
            operand = Quantized(moved(chance, operand.data, role), format=operand.format, **parts)
        elif isinstance(operand, Bound):
            operand = operand.map(lambda each, role=role: moved(chance, each, f"{role}.0"))
        elif operand is not None:
            operand = moved(chance, operand, role)
        changes[role] = operand
    if not problem.fused_b and chance.random() < 0.3:
        many_tokens = chance.random() < 0.5
        for role in sorted({"b", "down"} & changes.keys()):
            changes[role] = gemmcore.prepare(changes[role], many_tokens=many_tokens)
    if chance.random() < 0.5:
        changes |= {"out": None, "out_dtype": named(problem.out.format).dtype}
    return spec.replace(**changes), data == "integers" and not (problem.fused_a or problem.fused_b)
