"""Problems as users give them: in flags or as JSON."""

import json
from typing import Any, BinaryIO

from pydantic import ValidationError

from gemmcore import Problem, SpecError
from gemmcore._formats import result_formats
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
    **options: object,
) -> Problem:
    operand = parse_format(operand_format)
    out = result_formats(operand)[0] if out_format is None else parse_format(out_format)
    fields = {
        "m": m,
        "n": n,
        "k": k,
        "batch": () if batch in (None, 1) else (batch,),
        "a": {"format": operand},
        "b": {"format": operand},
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
