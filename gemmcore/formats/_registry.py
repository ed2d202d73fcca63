"""The formats by name, the plugins' among them, and which of them make a valid GEMM."""

from gemmcore._base import plugins
from gemmcore._base.caches import LOCK, Cache
from gemmcore._base.errors import SpecError
from gemmcore.formats._format import Format, declared
from gemmcore.formats._plain import BF16, DENSE, FLOATS, FP16, FP32, INT32
from gemmcore.formats.fp8 import E4M3, E4M3_FNUZ
from gemmcore.formats.int4 import INT4
from gemmcore.formats.int8 import INT8
from gemmcore.formats.mxfp4 import MXFP4
from gemmcore.formats.mxfp8 import MXFP8
from gemmcore.formats.nvfp4 import NVFP4

FormatRow = tuple[str, str, str]
"""The names of the formats of a, b and the result."""

BUILT_IN = {
    each.name: each for each in (FP16, BF16, FP32, INT8, INT32, MXFP4, E4M3, E4M3_FNUZ, INT4, NVFP4, MXFP8)
}
_BY_ANY_NAME = {name: each for each in BUILT_IN.values() for name in (each.name, *each.short_names)}

FIRST_SCALINGS: dict[str, tuple[str | None, ...]] = {
    MXFP4.name: (None,),
    E4M3.name: ("row", "tensor", "group", "block"),
    E4M3_FNUZ.name: ("row", "tensor", "group", "block"),
    INT8.name: ("row", "tensor"),
}
"""What release 0.1.0 had. Plugins that were written for it must be handed no other."""

_registered: Cache[None, dict[str, Format]] = Cache()


def registered() -> dict[str, Format]:
    """Every format by its name: the built-in ones, then those that plugins offer."""
    with LOCK:
        plugins.loaded()
        if None not in _registered:
            found = plugins.collected("gemmcore_formats", Format, lambda each: each.name, _BY_ANY_NAME)
            _registered.put(None, {each.name: each for each in found.values()})
        return dict(_registered[None])


def named(name: str) -> Format:
    """The format of that name or short name. Raises `SpecError` if there is none."""
    return _BY_ANY_NAME[name] if isinstance(name, str) and name in _BY_ANY_NAME else _offered(name, "format")


def quantized_named(name: object, what: str = "format") -> Format:
    """The same for the formats that a `Quantized` can have. `what` is the argument's name, for the error."""
    if isinstance(name, str) and name in _BY_ANY_NAME and _BY_ANY_NAME[name].scalings:
        return _BY_ANY_NAME[name]
    return _offered(name, what, quantized=True)


def _offered(name: object, what: str, quantized: bool = False) -> Format:
    choices = [each for each in registered().values() if each.scalings or not quantized]
    for each in choices:
        if isinstance(name, str) and name in (each.name, *each.short_names):
            return each
    names = " or ".join(repr(each.name) for each in choices)
    raise SpecError(f"{what} is {name!r:.80}; it must be {names}. Other formats need their plugin")


# What torch.compiler.assume_constant_result does, without importing the compiler.
_offered._dynamo_marked_constant = True  # type: ignore[attr-defined]


def declared_format(name: str) -> Format:
    """A format that a `Support` names. It loads no plugin, as its own may be half imported."""
    if (found := _BY_ANY_NAME.get(name) or declared.get(name)) is None:
        raise SpecError(f"there is no format {name!r:.60}; make its Format before a Support that names it")
    return found


def is_valid_row(a: Format, b: Format, result: Format) -> bool:
    """Bare operands must agree; a quantised one goes with any other. Only int8 × int8 can give int32."""
    if INT32 in (a, b):
        return False
    if result is INT32:
        return a is INT8 and b is INT8
    return result.name in FLOATS and (a is b or bool(a.scalings or b.scalings))


def valid_rows() -> tuple[FormatRow, ...]:
    """Every row of formats that a spec can have, with the registered formats."""
    known = registered().values()
    results = [BUILT_IN[name] for name in FLOATS]
    rows = [(a, b, result) for a in known for b in known for result in results] + [(INT8, INT8, INT32)]
    return tuple((a.name, b.name, result.name) for a, b, result in rows if is_valid_row(a, b, result))


def own_or_fp32(*operands: str) -> tuple[FormatRow, ...]:
    """The rows in which bare operands of these formats give a result in their own format, or in fp32."""
    return tuple((name, name, result) for name in operands for result in (name, FP32.name))


def can_be_dense(row: FormatRow) -> bool:
    """Whether both operands can be bare tensors."""
    return row[0] == row[1] and row[0] in DENSE


def default_result(a: str, *, quantized: bool) -> str:
    return BF16.name if quantized else INT32.name if a == INT8.name else a


def bias_formats(result: str) -> tuple[str, ...]:
    return (INT32.name,) if result == INT32.name else FLOATS
