"""Number formats, quantised matrices and packings, as data that plugins can add to."""

from gemmcore.formats import fp8, int4, int8, mxfp4, mxfp8, nvfp4
from gemmcore.formats._codec import encoded
from gemmcore.formats._format import Format, Part
from gemmcore.formats._packing import Packing, packings
from gemmcore.formats._plain import FLOATS, PLAIN
from gemmcore.formats._quantized import Matrix, Quantized, assembled, each_tensor, gathered, plain, stored
from gemmcore.formats._registry import named, registered

__all__ = [
    "FLOATS",
    "PLAIN",
    "Format",
    "Matrix",
    "Packing",
    "Part",
    "Quantized",
    "assembled",
    "each_tensor",
    "encoded",
    "fp8",
    "gathered",
    "int4",
    "int8",
    "mxfp4",
    "mxfp8",
    "named",
    "nvfp4",
    "packings",
    "plain",
    "registered",
    "stored",
]
