"""A kernel's arguments as a struct with named fields, which the compiler checks against the C++ one."""

import dataclasses
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from gemmcore._base.errors import SpecError
from gemmcore.jit.cpp import identifier, type_name
from gemmcore.jit.packer import Packer
from gemmcore.jit.sources import read_source


@dataclasses.dataclass(frozen=True)
class Scalar:
    """The type of a field that holds one number or address."""

    code: str
    """Its letter in Python's `struct` module."""
    kind: str
    """The `layout::Kind` of layout.h that the C++ member must have."""

    @property
    def size(self) -> int:
        return struct.calcsize(f"<{self.code}")

    @property
    def alignment(self) -> int:
        return self.size


POINTER = Scalar("Q", "kPointer")
"""The type of a field that holds an address."""
BOOL = Scalar("?", "kBool")
"""The type of a field that holds a bool."""
I32 = Scalar("i", "kSigned")
"""The type of a field that holds an int."""
I64 = Scalar("q", "kSigned")
"""The type of a field that holds a long long."""
U32 = Scalar("I", "kUnsigned")
"""The type of a field that holds an unsigned int."""
U64 = Scalar("Q", "kUnsigned")
"""The type of a field that holds an unsigned long long."""
F32 = Scalar("f", "kFloat")
"""The type of a field that holds a float."""
F64 = Scalar("d", "kFloat")
"""The type of a field that holds a double."""


@dataclasses.dataclass(frozen=True)
class Bytes:
    """The type of a field whose contents are opaque, such as a TMA descriptor."""

    size: int
    alignment: int = 1


@dataclasses.dataclass(frozen=True)
class Array:
    """The type of a C array. One of length 0 stands for a member that the C++ struct leaves out."""

    element: "FieldType"
    length: int

    @property
    def size(self) -> int:
        return self.element.size * self.length

    @property
    def alignment(self) -> int:
        return self.element.alignment if self.length else 1


class Field(NamedTuple):
    type: "FieldType"
    offset: int


class Struct:
    """The fields of a C++ struct, in order and under their C++ names: `Struct(data=POINTER, rows=I32)`.

    Positional arguments are base classes, whose fields come first and count as this struct's own.
    """

    def __init__(self, /, *bases: "Struct", **fields: "FieldType") -> None:
        self.fields: dict[str, Field] = {}
        self.size: int = 0
        self.alignment: int = 1
        for base in bases:
            start = self._append(base)
            for name, field in base.fields.items():
                self._declare(name, field.type, start + field.offset)
        for name, each in fields.items():
            if not isinstance(each, FieldType):
                raise SpecError(f"the field {name} is {each!r}; it must be a type such as gemmcore.jit.I32")
            self._declare(name, each, self._append(each))
        self.size += -self.size % self.alignment
        self._hash = hash(tuple(self.fields.items()))

    def _append(self, member: "FieldType") -> int:
        offset = self.size + -self.size % member.alignment
        self.size, self.alignment = offset + member.size, max(self.alignment, member.alignment)
        return offset

    def _declare(self, name: str, member: "FieldType", offset: int) -> None:
        if name in self.fields:
            raise SpecError(f"the field {name} is declared twice")
        self.fields[identifier(name)] = Field(member, offset)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Struct) and (self.size, self.fields) == (other.size, other.fields)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"Struct({', '.join(f'{name}={field.type}' for name, field in self.fields.items())})"

    def packer(self, /, **constants: Any) -> Callable[..., bytes]:
        """Packs the given fields now. Returns a function that takes the rest by keyword, and gives the bytes.

        A pointer is an address, an array a sequence, and a nested struct its packed bytes. Here that may also
        be a dict or a named tuple of its fields: any that this leaves out become keywords `outer__inner`.
        """
        packer = Packer(self.size)
        _bind(packer, self, 0, "", constants)
        return packer.function()

    def pack(self, /, **values: Any) -> bytes:
        """The bytes of the struct with all of these fields. On a hot path use `packer`."""
        return self.packer(**values)()

    def unpack(self, data: bytes) -> dict[str, Any]:
        """The fields in packed bytes, with a dict for each nested struct and a list for each array."""
        return {name: _unpack(field.type, data[field.offset :]) for name, field in self.fields.items()}

    def assertions(self, cpp_type: str) -> str:
        """C++ that compiles only if that type has this size, and each field this offset, size and kind."""
        checks = _assertions(self, type_name(cpp_type), cpp_type)
        return read_source("gemmcore.jit", "layout.h") + "".join(checks)


FieldType = Scalar | Bytes | Array | Struct


def _bind(packer: Packer, member: FieldType, offset: int, path: str, value: Any) -> None:
    value = value._asdict() if isinstance(member, Struct) and hasattr(value, "_asdict") else value
    if isinstance(member, Struct) and isinstance(value, Mapping):
        prefix = path and f"{path}__"
        if unknown := [prefix + name for name in value if name not in member.fields]:
            raise SpecError(f"there is no field {', '.join(unknown)}; there are {', '.join(member.fields)}")
        for name, (inner, start) in member.fields.items():
            if name in value:
                _bind(packer, inner, offset + start, prefix + name, value[name])
            else:
                _leave_open(packer, inner, offset + start, packer.keyword(prefix + name, not inner.size))
    elif isinstance(member, Array):
        if len(value) != member.length:
            raise SpecError(f"the field {path} takes {member.length} elements, not {len(value)}")
        for index, each in enumerate(value):
            _bind(packer, member.element, offset + index * member.element.size, f"{path}__{index}", each)
    else:
        packer.constant(offset, _code(member), path, value)


def _leave_open(packer: Packer, member: FieldType, offset: int, variable: str) -> None:
    if isinstance(member, Array):
        for index, element in enumerate(packer.elements(variable, member.length)):
            _leave_open(packer, member.element, offset + index * member.element.size, element)
    else:
        packer.variable(offset, _code(member), variable)


def _code(member: FieldType) -> str:
    return member.code if isinstance(member, Scalar) else f"{member.size}s"


def _unpack(member: FieldType, data: bytes) -> Any:
    if isinstance(member, Scalar):
        return struct.unpack_from(f"<{member.code}", data)[0]
    if isinstance(member, Array):
        return [_unpack(member.element, data[i * member.element.size :]) for i in range(member.length)]
    return member.unpack(data) if isinstance(member, Struct) else data[: member.size]


def _assertions(member: FieldType, cpp_type: str, path: str) -> Iterator[str]:
    def check(condition: str, subject: str, what: str) -> str:
        return f'static_assert({condition}, "Python declares another {what} for {subject}");\n'

    if not member.size:
        return
    yield check(f"sizeof({cpp_type}) == {member.size}", path, "size")
    if isinstance(member, Scalar):
        yield check(f"layout::is<{cpp_type}>(layout::{member.kind})", path, "type")
    elif isinstance(member, Array):
        yield from _assertions(member.element, f"layout::Element<{cpp_type}>::Type", f"{path}[0]")
    elif isinstance(member, Struct):
        for name, (inner, offset) in member.fields.items():
            if inner.size:
                yield check(f"LAYOUT_OFFSET({name}, {cpp_type}) == {offset}", f"{path}.{name}", "offset")
                yield from _assertions(inner, f"decltype({cpp_type}::{name})", f"{path}.{name}")
