"""Makes a `Kernel` of a family of GEMM kernels, with the steps that every family needs around its own launch.

From the outside in: a per-tensor scale over a batch; batch dimensions that the family lacks; an act-order
weight's order; rows that end within a vector; converting `a`; and a gate that the family cannot fuse.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from gemmcore import GemmSpec, Kernel, Launch, Operand, Problem, Quantized, Support, Target, Verified
from gemmcore.backends.cuda import packings
from gemmcore.backends.cuda.archs import ARCHITECTURES, architecture
from gemmcore.backends.cuda.kernels import activations, costs, second_pass
from gemmcore.backends.cuda.kernels.scheme import Scheme
from gemmcore.backends.cuda.runtime import RUN_ON_HOPPER, check_available
from gemmcore.formats import assembled, named
from gemmcore.plugin import by_members, member

VECTOR_BITS = 128
FP32 = Operand(format="fp32")


def fuses_whole_groups(problem: Problem) -> bool:
    """A packing's rows are read in groups, so the second half of a gated weight must start one."""
    return problem.gated != "halves" or not problem.b.is_repacked or problem.n // 2 % packings.GROUP_ROWS == 0


class Family(NamedTuple):
    """Its functions get the problem that the steps above leave."""

    config: Callable[[Problem, Target], Hashable]
    estimate: Callable[[Problem, Target], float]
    build: Callable[[Problem, Target], Launch]
    batch_dims: int = 0
    """That one launch takes, unless the operands have scales."""
    fuses_gate: Callable[[Problem], bool] = fuses_whole_groups
    waits: bool = True
    """Whether its kernels wait for the previous one themselves, so that steps may overlap them (PDL)."""

    def kernel(
        self,
        name: str,
        support: Support,
        priority: int,
        summary: str,
        verified: tuple[Verified, ...],
        **options: Any,
    ) -> Kernel:
        usual: dict[str, Any] = {
            "check_available": check_available,
            "scratch": functools.partial(scratch_bytes, self),
        }
        options = usual | options
        return Kernel(
            name,
            support,
            functools.partial(build, self),
            priority,
            summary=summary,
            config=functools.partial(config, self),
            verified=verified,
            precompiles=True,
            estimate=functools.partial(estimate_us, self),
            **options,
        )


def verified_from_ampere(cp_async: bool = True) -> tuple[Verified, ...]:
    """For a kernel that is meant for Ampere and later, or else for the GPUs before those."""
    meant_for = (
        arch for arch, row in ARCHITECTURES.items() if row.cp_async == cp_async and arch != RUN_ON_HOPPER.arch
    )
    return RUN_ON_HOPPER, *(
        Verified(arch, "compiled", "its tiles are among those run on sm_90") for arch in meant_for
    )


def innermost(family: Family, problem: Problem) -> Problem:
    """The problem that the family itself gets."""
    return _ungated(family, _padded(member(_quantized_first(problem), _batch_dims(family, problem))))


def config(family: Family, problem: Problem, target: Target) -> Hashable:
    return family.config(innermost(family, problem), target)


def estimate_us(family: Family, problem: Problem, target: Target) -> float:
    own = innermost(family, problem)
    gate = second_pass.time_us(costs.Work.of(own), 1, target) if problem.gated and not own.gated else 0
    each = activations.time_us(own, target) + family.estimate(own, target) + gate
    return costs.launches_us(problem, _batch_dims(family, problem), each)


def scratch_bytes(family: Family, problem: Problem, target: Target) -> int:
    """Of the steps: at most a 16-bit copy of `a` for each, a padded weight, and a gate's fp32 sums."""
    own, scheme = innermost(family, problem), Scheme.of(problem)
    is_padded, is_converted = own.k != problem.k, bool(problem.quantize_a) or scheme.a != problem.a.format
    rows = problem.m * (torch.Size(problem.batch).numel() if problem.a_scale == "tensor" else 1)
    is_expanded = getattr(family.config(own, target), "expands", False)
    size = 2 * rows * own.k * (is_converted + is_expanded + is_padded + problem.b.is_ordered)
    size += is_padded * named(own.b.format).nbytes((own.groups or 1, own.n, own.k), own.b.scale)
    return size + 4 * torch.Size(own.batch).numel() * own.m * own.n * (own.gated != problem.gated)


def build(family: Family, problem: Problem, target: Target) -> Launch:
    if (quantized := _quantized_first(problem)) is not problem:
        quantize, rest = activations.activation_quantizer(problem, target), build(family, quantized, target)
        return lambda spec, out: rest(spec.replace(a=quantize(spec.a)), out)
    return by_members(
        functools.partial(_build_ordered, family), _batch_dims(family, problem), problem, target
    )


def needs_floats(problem: Problem) -> bool:
    """Whether there are steps before `a` is converted."""
    return problem.b.is_ordered or _padded(problem) is not problem


def _batch_dims(family: Family, problem: Problem) -> int:
    return 0 if Scheme.of(problem).scaled else family.batch_dims


def _quantized_first(problem: Problem) -> Problem:
    if problem.a_scale != "tensor" or not problem.batch:
        return problem
    return problem.model_copy(update={"a": problem.multiplied_a, "quantize_a": None, "a_scale": "row"})


def _build_ordered(family: Family, problem: Problem, target: Target) -> Launch:
    if not problem.b.is_ordered:
        return _build_padded(family, problem, target)
    reorder = activations.reorderer(problem, target, family.waits and architecture(target).pdl)
    rest = _build_padded(family, problem.model_copy(update={"a": Operand(format=problem.a.format)}), target)
    return lambda spec, out: rest(spec.replace(a=reorder(spec)), out)


def _padded(problem: Problem) -> Problem:
    """Four-bit rows in no packing must be whole vectors. That is rare enough to copy them in each call."""
    plain = [each for each in (problem.a, problem.b) if not each.is_repacked]
    missing = -problem.k % max(VECTOR_BITS // named(each.format).bits for each in plain)
    if not (missing and problem.is_quantized):
        return problem
    changes: dict[str, Any] = {"k": problem.k + missing, "a": problem.a.replace(layout="packed")}
    if not problem.b.is_repacked:
        changes |= {"b": problem.b.replace(layout="packed"), "prepared": False}
    return problem.model_copy(update=changes)


def _build_padded(family: Family, problem: Problem, target: Target) -> Launch:
    padded = _padded(problem)
    rest, pads_b = _build_converted(family, padded, target), not problem.b.is_repacked
    if padded is problem:
        return rest
    return lambda spec, out: rest(
        spec.replace(a=_pad(spec.a, padded.k), b=_pad(spec.b, padded.k) if pads_b else spec.b), out
    )


def _pad(matrix: Any, k: int) -> Any:
    """Zeros for the codes of a `Quantized`, and for any scales that those need."""
    if not isinstance(matrix, Quantized):
        return F.pad(matrix, (0, k - matrix.shape[-1])).contiguous()
    own = named(matrix.format)
    scale = own.parts(matrix.scaling)[0].shape((k,))[-1]
    return assembled(
        _pad(matrix.data, k // own.values_per_element),
        _pad(matrix.scale, scale),
        own.name,
        matrix.scaling,
        *matrix.tensors[2:],
    )


def _build_converted(family: Family, problem: Problem, target: Target) -> Launch:
    multiply = build_gated(family, problem, target)
    if getattr(family.config(_ungated(family, problem), target), "quantizes", False):
        return multiply
    convert = activations.converter(problem, target, family.waits and architecture(target).pdl)
    if convert is None:
        return multiply
    return lambda spec, out: multiply(spec.replace(a=convert(spec.a, spec.a_scale)), out)


def _ungated(family: Family, problem: Problem) -> Problem:
    if not problem.gated or family.fuses_gate(problem):
        return problem
    return problem.model_copy(update={"epilogue": None, "out": FP32})


def build_gated(family: Family, problem: Problem, target: Target) -> Launch:
    """The launch for an `a` that is converted already."""
    ungated = _ungated(family, problem)
    multiply = family.build(ungated, target)
    if ungated is problem:
        return multiply
    apply_gate, shape = second_pass.gate(problem, target), (*problem.batch, problem.m, problem.n)

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        sums = out.new_empty(shape, dtype=torch.float32)
        multiply(spec.replace(epilogue=None), sums)
        apply_gate(spec.replace(bias=None), out, sums)

    return launch
