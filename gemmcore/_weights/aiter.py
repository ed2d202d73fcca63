"""MXFP4 in the shuffled layout of AMD's AITER. docs/formats.md has the formulas."""

import torch
import torch.nn.functional as F

from gemmcore._base.errors import SpecError
from gemmcore._base.validation import check_memory
from gemmcore._spec.prepared import contiguous_copy, unwrap
from gemmcore._weights.prepare import Prepared
from gemmcore.formats._quantized import Quantized, plain
from gemmcore.formats._repacked import Repacked
from gemmcore.formats.mxfp4 import BLOCK, MXFP4

PACKING = "shuffled"  # which the ROCm backend offers
N_MULTIPLE, K_MULTIPLE = 16, 64
SCALE_ROWS, SCALE_COLUMNS = 32, 8  # of a tile of scales
PADDED_SCALE_ROWS = 256  # AITER pads to this, or only to whole tiles


def to_aiter(weight: Quantized | Prepared) -> tuple[torch.Tensor, torch.Tensor]:
    """The shuffled data and scales, as new uint8 tensors. The scales' padding is zero."""
    matrix = plain(unwrap(weight))
    if not (isinstance(matrix, Quantized) and matrix.format == MXFP4.name):
        found = matrix.format if isinstance(matrix, Quantized) else f"a {type(matrix).__name__}"
        raise SpecError(f"weight is {found}; AITER's layout is for a Quantized in mxfp4")
    n, k = _sizes(matrix.data)
    shuffled = Repacked.of(matrix, PACKING)
    scale = shuffled.scale.view(n + -n % SCALE_ROWS, -1)
    return shuffled.data.view(n, k // 2), F.pad(scale, (0, 0, 0, -len(scale) % PADDED_SCALE_ROWS))


def from_aiter(data: torch.Tensor, scale: torch.Tensor) -> Quantized:
    """The plain layout of shuffled data [N, K / 2] and scales. Their padding is never read."""
    matrix = _shuffled(data, scale)._plain()
    return Quantized(contiguous_copy(matrix.data), contiguous_copy(matrix.scale), MXFP4.name)


def prepare_aiter(data: torch.Tensor, scale: torch.Tensor) -> Prepared:
    """`prepare(from_aiter(data, scale))`, but with no copy where the kernels read that layout."""
    return Prepared(_shuffled(data, scale))


def _shuffled(data: torch.Tensor, scale: torch.Tensor) -> Repacked:
    for name, tensor, alias in (
        ("data", data, torch.float4_e2m1fn_x2),
        ("scale", scale, torch.float8_e8m0fnu),
    ):
        check_memory(name, tensor)
        if tensor.dtype not in (torch.uint8, alias):
            raise SpecError(f"{name} is {tensor.dtype}; AITER's layout needs torch.uint8 or {alias}")
    n, k = _sizes(data)
    columns = k // BLOCK + -(k // BLOCK) % SCALE_COLUMNS
    heights = sorted({n + -n % SCALE_ROWS, n + -n % PADDED_SCALE_ROWS})
    # AITER also views the same bytes with a row for each row of tiles.
    shapes: list[tuple[int, ...]] = [
        shape for rows in heights for shape in ((rows, columns), (rows // SCALE_ROWS, columns * SCALE_ROWS))
    ]
    if scale.shape not in shapes:
        wanted = " or ".join(str([rows, columns]) for rows in heights)
        raise SpecError(f"scale has shape {list(scale.shape)}; for N = {n} and K = {k} it must be {wanted}")
    if data.device != scale.device:
        raise SpecError(f"scale is on {scale.device} but data is on {data.device}")
    groups = (
        data.view(torch.uint8).reshape(n // 16, 8 * k),
        scale.view(torch.uint8).reshape(-1, SCALE_ROWS * columns),
    )
    return Repacked(groups, PACKING, MXFP4.name, None, range(n), k)


def _sizes(data: torch.Tensor) -> tuple[int, int]:
    if data.dim() != 2 or not data.numel() or data.shape[0] % N_MULTIPLE or 2 * data.shape[1] % K_MULTIPLE:
        raise SpecError(
            f"data has shape {list(data.shape)}; AITER's layout needs [N, K / 2], "
            f"with N a multiple of {N_MULTIPLE} and K of {K_MULTIPLE}, neither 0"
        )
    return data.shape[0], 2 * data.shape[1]
