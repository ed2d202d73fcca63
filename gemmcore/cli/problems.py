"""Problems as users give them: in flags or as JSON."""

import json
from typing import Any, BinaryIO

from pydantic import ValidationError

from gemmcore import Problem, SpecError
from gemmcore._formats import SCALINGS, default_result
from gemmcore._validate import as_spec_error
from gemmcore.cli.common import parse_format

MAX_JSON_BYTES = 2**20


def read_problem(file: BinaryIO) -> Problem:
    return _validated(read_json(file, MAX_JSON_BYTES), f"{getattr(file, 'name', '<stdin>')}: ")


def read_json(file: BinaryIO, max_bytes: int) -> Any:
    name, text = getattr(file, "name", "<stdin>"), file.read(max_bytes + 1)
    if len(text) > max_bytes:
        raise SpecError(f"{name} is over {max_bytes} bytes, more than such a file can need")
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise SpecError(f"{name} is not valid JSON: {error}") from None


def problem_from_flags(
    m: int,
    n: int,
    k: int,
    operand_format: str,
    out_format: str | None = None,
    *,
    bias: bool = False,
    batch: int | None = None,
    b_format: str | None = None,
    scale: str | None = None,
    quantize_a: str | None = None,
    **options: object,
) -> Problem:
    a = parse_format(operand_format)
    b = parse_format(b_format) if b_format else a
    if scale and not SCALINGS.keys() & {a, b}:
        raise SpecError(f"--scale applies to {', '.join(SCALINGS)}; a is {a} and b is {b}")
    scale = scale or (None if a == b == "int8" else "row")
    a_scale, b_scale = (scale if name in SCALINGS else None for name in (a, b))
    quantized = bool(a_scale) or a == "mxfp4"
    out = default_result(a, quantized=quantized) if out_format is None else parse_format(out_format)
    fields = {
        "m": m,
        "n": n,
        "k": k,
        "batch": () if batch in (None, 1) else (batch,),
        "a": {"format": a, "scale": "group" if a_scale == "block" else a_scale},
        "b": {"format": b, "scale": b_scale},
        "quantize_a": quantize_a and parse_format(quantize_a),
        "out": {"format": out},
        "bias": {"format": out, "layout": "vector"} if bias else None,
        **options,
    }
    return _validated(fields, "")


def _validated(fields: Any, prefix: str) -> Problem:
    try:
        return Problem.model_validate(fields)
    except ValidationError as error:
        raise as_spec_error(error, prefix) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"{key!r} is given twice")
        fields[key] = value
    return fields
