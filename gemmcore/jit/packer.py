"""Generates the function that packs a struct on each launch.

It is one call of `struct.Struct.pack`, in which each run of constant fields is a single string of bytes. It
returns fresh bytes, as threads would race over a shared buffer.
"""

import functools
import keyword
import struct
from collections.abc import Callable
from types import CodeType
from typing import Any

from gemmcore._base.errors import SpecError


class Packer:
    """The bytes of the constant fields, and where the others go. Codes are the `struct` module's."""

    def __init__(self, size: int) -> None:
        self.image = bytearray(size)
        self.keywords: list[str] = []
        self.statements: list[str] = []
        self.slots: list[tuple[int, str, str]] = []  # offset, code and variable, in the order of the offsets

    def constant(self, offset: int, code: str, name: str, value: Any) -> None:
        if code.endswith("s") and not (isinstance(value, bytes) and len(value) == struct.calcsize(code)):
            _wrong_size(name, struct.calcsize(code))
        try:
            struct.pack_into(f"<{code}", self.image, offset, value)
        except (struct.error, OverflowError) as error:
            raise SpecError(f"the field {name} cannot hold {value!r}: {error}") from None

    def keyword(self, name: str, is_empty: bool) -> str:
        """Adds a parameter, and returns its variable. That of a field with no bytes may be left out."""
        name += "_" * keyword.iskeyword(name)
        self.keywords.append(name + "=b''" * is_empty)
        return name

    def elements(self, variable: str, length: int) -> list[str]:
        """A variable for each element of a sequence."""
        elements = [f"{variable}__{index}" for index in range(length)]
        self.statements.append(f"[{', '.join(elements)}] = {variable}")
        return elements

    def variable(self, offset: int, code: str, variable: str) -> None:
        if code.endswith("s"):  # `struct` would silently pad or cut bytes of another length
            size = struct.calcsize(code)
            self.statements.append(f"if _len({variable}) != {size}: _wrong({variable!r}, {size})")
        self.slots.append((offset, code, variable))

    def function(self) -> Callable[..., bytes]:
        scope: dict[str, Any] = {"_len": len, "_wrong": _wrong_size}
        codes, values, end = "<", [], 0
        for offset, code, variable in [*self.slots, (len(self.image), "", "")]:
            if any(constant := bytes(self.image[end:offset])):
                scope[f"_at{end}"] = constant
                values.append(f"_at{end}")
            codes += f"{len(constant)}{'s' if any(constant) else 'x'}" * bool(constant) + code
            values.append(variable)
            end = offset + struct.calcsize(f"<{code}")
        scope["_pack"] = struct.Struct(codes).pack
        parameters = ", ".join(["*", *self.keywords]) if self.keywords else ""
        body = [*self.statements, f"return _pack({', '.join(values)})"]
        exec(_compiled("\n    ".join([f"def pack({parameters}):", *body])), scope)
        function: Callable[..., bytes] = scope["pack"]
        return function


@functools.lru_cache(1024)
def _compiled(source: str) -> CodeType:
    return compile(source, "<gemmcore.jit.Struct.packer>", "exec")


def _wrong_size(path: str, size: int) -> None:
    raise SpecError(f"the field {path} takes exactly {size} bytes")
