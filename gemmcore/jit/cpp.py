"""Writes a kernel's config as C++. Only checked names and numbers are written, so text never becomes code."""

import math
import re
from collections.abc import Mapping

from gemmcore._base.errors import SpecError

ConfigValue = bool | int | float | str
"""A constant, or a string that names a C++ type."""

_NAME = r"[A-Za-z_]\w*"
# Template arguments are types and integers. Without a semicolon, brace, bracket or slash nothing else fits.
_TYPE = rf"{_NAME}(::{_NAME})*(<[\w<>,: -]*>(::{_NAME})*)?"


def identifier(text: str) -> str:
    """The text, if it is a C++ identifier. Raises `SpecError` otherwise."""
    if not isinstance(text, str) or not re.fullmatch(_NAME, text, re.ASCII):
        raise SpecError(f"{text!r} is not a C++ identifier")
    return text


def type_name(text: str) -> str:
    """The text, if it names a C++ type, such as `Tile<Bf16, 64>`. Raises `SpecError` otherwise."""
    if not isinstance(text, str) or not re.fullmatch(_TYPE, text, re.ASCII):
        raise SpecError(f"{text!r} is not the name of a C++ type")
    return text


def config_source(members: Mapping[str, ConfigValue], name: str = "Config") -> str:
    """A C++ struct with a `static constexpr` for each number or bool, and a type alias for each string.

    Members keep their order, so a type may use the members before it: `{"kRows": 64, "A": "Tile<kRows>"}`.
    """
    lines = "".join(f"  {_member(identifier(key), value)};\n" for key, value in members.items())
    return f"struct {identifier(name)} {{\n{lines}}};\n"


def _member(name: str, value: ConfigValue) -> str:
    if isinstance(value, str):
        return f"using {name} = {type_name(value)}"
    if isinstance(value, bool):
        return f"static constexpr bool {name} = {str(value).lower()}"
    if isinstance(value, int) and abs(value) < 2**63:
        return f"static constexpr {'int' if abs(value) < 2**31 else 'long long'} {name} = {value:d}"
    if isinstance(value, float) and math.isfinite(value):
        return f"static constexpr float {name} = {value.hex()}f"
    raise SpecError(
        f"{name} is {value!r}; a config holds bools, 64-bit integers, finite floats and type names"
    )
