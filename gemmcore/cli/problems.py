"""Problems as users give them: in flags, as JSON, or as a model."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from gemmcore import Bound, Elementwise, Operand, Problem, SpecError, Target
from gemmcore._base.files import read_json
from gemmcore._base.validation import validated
from gemmcore._functions.elementwise import SWIGLU
from gemmcore._weights.prepare import as_prepared
from gemmcore.cli.lookup import parse_format
from gemmcore.cli.model import Layer, read_model
from gemmcore.formats import FLOATS, Format, named, registered
from gemmcore.formats._registry import default_result

MAX_JSON_BYTES = 2**20


class Formats(NamedTuple):
    """The flags that say what is multiplied."""

    format: str | None = None
    b_format: str | None = None
    scale: str | None = None
    quantize_a: str | None = None
    a_scale: str | None = None


def read_problem(file: BinaryIO) -> Problem:
    name, fields = getattr(file, "name", "<stdin>"), read_json(file, MAX_JSON_BYTES)
    if isinstance(fields, dict) and fields.keys() & {"model_type", "hidden_size"}:
        raise SpecError(f"{name} is a model's config; give it with --config")
    return validated(Problem, fields, f"{name}: ")


def problem_from_shape(text: str, formats: Formats, **options: Any) -> Problem:
    sizes = re.fullmatch(r"\s*" + r"\s*[xX×*,]\s*".join([r"([0-9]{1,18})"] * 3) + r"\s*", text)
    if not sizes:
        raise SpecError(f"shape is {text!r}; write MxNxK, such as 16x4096x4096")
    return problem_from_flags(int(sizes[1]), int(sizes[2]), int(sizes[3]), formats, **options)


def problem_from_flags(
    m: int,
    n: int,
    k: int,
    formats: Formats,
    out_format: str | None = None,
    *,
    bias: bool = False,
    batch: int | None = None,
    **options: Any,
) -> Problem:
    a = parse_format(formats.format or "bf16")
    b = parse_format(formats.b_format) if formats.b_format else a
    if formats.scale and not (_has_choice(a) or _has_choice(b)):
        names = ", ".join(name for name, each in registered().items() if _has_choice(each))
        raise SpecError(f"--scale applies to {names}; a is {a.name} and b is {b.name}")
    bare = a is b and a.plain and not formats.scale
    a_scale, b_scale = (None, None) if bare else _scalings(a, b, formats.scale)
    usual = default_result(a.name, quantized=a.is_quantized(a_scale))
    out = usual if out_format is None else parse_format(out_format).name
    fields = {
        "m": m,
        "n": n,
        "k": k,
        "batch": () if batch in (None, 1) else (batch,),
        "a": {"format": a.name, "scale": a.for_single_rows(a_scale)},
        "b": {"format": b.name, "scale": b_scale},
        "quantize_a": formats.quantize_a and parse_format(formats.quantize_a).name,
        "a_scale": formats.a_scale or "row",
        "out": {"format": out},
        "bias": {"format": out, "layout": "vector"} if bias else None,
        **options,
    }
    return validated(Problem, fields)


def _has_choice(own: Format) -> bool:
    return any(own.scalings)


def _scalings(a: Format, b: Format, asked: str | None) -> list[str | None]:
    """What was asked for, in each operand that can have it; or else its default, for weights like `a`."""
    if asked and asked not in (*a.scalings, *b.scalings):
        (b if _has_choice(b) else a).scaling_for(asked)  # which raises
    return [
        own.scaling_for(asked if asked in own.scalings else None, a.dtype) if _has_choice(own) else None
        for own in (a, b)
    ]


def with_experts(
    problem: Problem, experts: int, top_k: int | None, activation: Bound | Elementwise = SWIGLU
) -> Problem:
    """The grouped GEMM with such weights; or with `top_k` the MoE layer, whose `down` is stored alike."""
    fields = dict(problem) | {"groups": experts}
    if top_k is not None:
        function = activation.function if isinstance(activation, Bound) else activation
        fields["epilogue"] = {"expression": function.expression}
        fields["moe"] = {"top_k": top_k, "down": problem.b, "down_bias": problem.bias, "ids": "int64"}
    return validated(Problem, fields)


def model_problems(
    path: Path, ranks: int, fusings: Iterable[bool], formats: Formats, target: Target, **options: Any
) -> dict[Layer, Problem]:
    """A model's GEMMs for one token, as `gemmcore.nn.from_pretrained` would pose them.

    A quantised --format is the weights' alone. With no flag for them, they are as the checkpoint has them.
    """
    model, follows_checkpoint = read_model(path), not (formats.format or formats.b_format or formats.scale)
    if formats.format is None or parse_format(formats.format).name not in FLOATS:
        formats = formats._replace(
            format=model.config.sizes.dtype, b_format=formats.b_format or formats.format
        )
    try:
        layers = [layer for fused in fusings for layer in model.layers(ranks, fused)]
    except SpecError as error:
        raise SpecError(f"{path}: {error}") from None
    problems = {}
    for layer in layers:
        try:
            own = _as_stored(layer, formats) if follows_checkpoint else formats
            layer = _padded(layer, problem_from_flags(1, 0, 0, own).b)
            problem = problem_from_flags(1, layer.n, layer.k, own, bias=layer.bias, **options)
            if layer.experts:
                problem = with_experts(problem, layer.experts, layer.top_k, layer.activation)
        except SpecError as error:
            raise SpecError(f"{layer.name} of {path}: {error}") from None
        problems[layer] = as_prepared(problem, target) if problem.b.is_quantized else problem
    return problems


def _as_stored(layer: Layer, formats: Formats) -> Formats:
    if layer.stored is None:
        return formats
    weight, activations = layer.stored
    if not formats.quantize_a:
        formats = formats._replace(quantize_a=activations.quantize_a, a_scale=activations.a_scale)
    return formats._replace(b_format=weight.format, scale=weight.scale)


def _padded(layer: Layer, weight: Operand) -> Layer:
    """A rank's share of an MLP's width, or of any K, is padded to whole groups of scales."""
    group = (
        max((part.k or 1 for part in named(weight.format).parts(weight.scale)), default=1)
        if weight.is_quantized
        else 1
    )
    if layer.widths:
        width = layer.n // layer.widths
        return layer._replace(n=layer.widths * (width + -width % group))
    return layer._replace(k=layer.k + -layer.k % group) if layer.shares_k else layer


def check_model_flags(config: Path | None, *others: object) -> None:
    if config is None and any(others):
        raise SpecError("--tp, --tokens and --unfused describe a model; give its --config")
