"""Named arguments and configs: their bytes, and the compilers' verdict on them."""

import ctypes
from typing import NamedTuple

import pytest

from gemmcore import CompileError, SpecError
from gemmcore.backends.cuda.runtime import Program, compile_cubin
from gemmcore.jit import BOOL, F32, I32, I64, POINTER, U32, Array, Bytes, Struct, config_source

ROW = Struct(data=POINTER, stride=I64, format=I32)
FIELDS = {"map": Bytes(128, 64), "out": ROW, "absent": Array(I32, 0), "sizes": Array(I32, 3), "gain": F32}
BASE = Struct(bound=Array(ROW, 2))
ARGUMENTS = Struct(BASE, **FIELDS)
SOURCE = """
enum class Format : int { kFp16 };
struct Row { const char* __restrict__ data; long long stride; Format format; };
struct alignas(64) Map { char opaque[128]; };
template <int kCount> struct Base { Row bound[kCount]; };
template <class Config> struct Empty {
  static_assert(Config::kHalf == 0.5f && Config::kYes && sizeof(typename Config::Rows) == 48, "config");
  struct Arguments : Config::Rows { Map map; Row out; int sizes[3]; float gain; };
  static __device__ void run(const Arguments&) {}
};
"""
CONFIG = {"kCount": 2, "kHalf": 0.5, "kYes": True, "Rows": "Base<kCount>"}


class Row(NamedTuple):
    data: int
    stride: int
    format: int


class CRow(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("stride", ctypes.c_int64), ("format", ctypes.c_int))


def test_the_bytes_are_those_of_a_c_struct():
    assert ROW.pack(format=-3, data=2**63, stride=-5) == bytes(CRow(2**63, -5, -3))
    assert Struct(flag=BOOL, row=ROW).pack(flag=True, row=Row(1, 2, 3)) == b"\1" + bytes(7) + bytes(
        CRow(1, 2, 3)
    )


def test_bound_and_open_fields_give_the_same_bytes():
    rows = [Row(1, 2, 3)._asdict(), Row(4, 5, 6)._asdict()]
    values = {"bound": rows, "map": bytes(range(128)), "out": Row(7, 8, 9)._asdict(), "absent": []}
    values |= {"sizes": [10, 11, 12], "gain": 0.25}
    whole = ARGUMENTS.pack(**values)
    assert (len(whole), ARGUMENTS.unpack(whole)) == (256, values)
    pack = ARGUMENTS.packer(map=values["map"], out={"stride": 8}, gain=0.25)
    bound = [ROW.pack(**row) for row in rows]
    assert pack(bound=bound, out__data=7, out__format=9, sizes=(10, 11, 12)) == whole


@pytest.mark.parametrize(
    ("attempt", "error", "words"),
    [
        (lambda: ROW.packer(strde=1), SpecError, "no field strde"),
        (lambda: ARGUMENTS.packer(out={"dat": 1}), SpecError, "no field out__dat"),
        (lambda: ROW.pack(data=1, stride=1), TypeError, "format"),
        (lambda: ROW.packer(data=1, stride=1)(format=1, stride=2), TypeError, "stride"),
        (lambda: ROW.packer(format=2**31), SpecError, "format cannot hold"),
        (lambda: ARGUMENTS.packer(map=b"short"), SpecError, "exactly 128 bytes"),
        (lambda: Struct(row=ROW).packer()(row=b"short"), SpecError, "exactly 24 bytes"),
        (lambda: ARGUMENTS.packer(sizes=[1]), SpecError, "3 elements"),
        (lambda: Struct(sizes=Array(I32, 2)).packer()(sizes=[1, 2, 3]), ValueError, "too many"),
        (lambda: Struct(ROW, data=I32), SpecError, "declared twice"),
        (lambda: Struct(data=int), SpecError, "must be a type"),
        (lambda: Struct(**{"a): pass #": I32}), SpecError, r"not a C\+\+ identifier"),
        (lambda: config_source({"k = 1; int x": 1}), SpecError, r"not a C\+\+ identifier"),
        (lambda: config_source({"T": "int; int x"}), SpecError, "not the name of"),
        (lambda: config_source({"T": "A<1>\n#define x"}), SpecError, "not the name of"),
        (lambda: config_source({"k": float("nan")}), SpecError, "finite"),
    ],
)
def test_mistakes_are_named(attempt, error, words):
    with pytest.raises(error, match=words):
        attempt()


def test_nvrtc_agrees_with_the_declaration():
    cubin, _ = compile_cubin(Program(SOURCE, "Empty<Config>", 32, ARGUMENTS, config=CONFIG), "sm_80")
    assert cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (FIELDS | {"out": Struct(stride=I64, data=POINTER, format=I32)}, r"offset for \S+\.out\.stride"),
        (FIELDS | {"out": Struct(data=I64, stride=I64, format=I32)}, r"type for \S+\.out\.data"),
        (FIELDS | {"out": Struct(data=POINTER, stride=I64, format=I64)}, r"size for \S+\.out\.format"),
        (FIELDS | {"sizes": Array(U32, 3)}, r"type for \S+\.sizes\[0\]"),
        (FIELDS | {"gain": I32}, r"type for \S+\.gain"),
        (FIELDS | {"extra": I32}, 'no member "extra"'),
    ],
)
def test_nvrtc_finds_a_wrong_declaration_of_the_right_size(fields, words):
    wrong = Struct(BASE, **fields)
    assert wrong.size == ARGUMENTS.size
    with pytest.raises(CompileError, match=words):
        compile_cubin(Program(SOURCE, "Empty<Config>", 32, wrong, config=CONFIG), "sm_80")


def test_messages_name_the_users_line_after_an_included_header():
    source = "#include <gemmcore/ptx/types.cuh>\nu32 fine;\nnonsense here;"
    with pytest.raises(CompileError, match=r"source\(3\): error"):
        compile_cubin(Program(source, "Missing", 32, ROW), "sm_80")
    with pytest.raises(CompileError, match=r"no source file 'nothing\.cuh'"):
        compile_cubin(Program("#include <gemmcore/nothing.cuh>", "Missing", 32, ROW), "sm_80")
