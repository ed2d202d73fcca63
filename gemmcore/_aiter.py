"""MXFP4 in the shuffled layout of AMD's AITER. docs/formats.md has the formulas."""

import torch
import torch.nn.functional as F

from gemmcore._errors import SpecError
from gemmcore._formats import MX_BLOCK
from gemmcore._prepared import Prepared, unwrap
from gemmcore._quantized import Quantized, plain
from gemmcore._validate import check_memory

N_MULTIPLE, K_MULTIPLE = 16, 64
SCALE_ROWS, SCALE_COLUMNS = 32, 8  # of a tile of scales
PADDED_SCALE_ROWS = 256  # AITER pads to this, or only to whole tiles


def to_aiter(weight: Quantized | Prepared) -> tuple[torch.Tensor, torch.Tensor]:
    """The shuffled data and scales, as new uint8 tensors. The scales' padding is zero."""
    matrix = plain(unwrap(weight))
    if not (isinstance(matrix, Quantized) and matrix.format == "mxfp4"):
        found = matrix.format if isinstance(matrix, Quantized) else f"a {type(matrix).__name__}"
        raise SpecError(f"weight is {found}; AITER's layout is for a Quantized in mxfp4")
    n, k = _sizes(matrix.data)
    data = matrix.data.reshape(n // 16, 16, k // 32, 16).transpose(1, 2)
    scale = F.pad(matrix.scale, (0, -(k // MX_BLOCK) % SCALE_COLUMNS, 0, -n % PADDED_SCALE_ROWS))
    rows, columns = scale.shape
    tiles = scale.reshape(rows // SCALE_ROWS, 2, 16, columns // SCALE_COLUMNS, 2, 4).permute(0, 3, 5, 2, 4, 1)
    return _copied(data, n, k // 2), _copied(tiles, rows, columns)


def from_aiter(data: torch.Tensor, scale: torch.Tensor) -> Quantized:
    """The plain layout of shuffled data [N, K / 2] and scales. Their padding is never read."""
    for name, tensor, alias in (
        ("data", data, torch.float4_e2m1fn_x2),
        ("scale", scale, torch.float8_e8m0fnu),
    ):
        check_memory(name, tensor)
        if tensor.dtype not in (torch.uint8, alias):
            raise SpecError(f"{name} is {tensor.dtype}; AITER's layout needs torch.uint8 or {alias}")
    n, k = _sizes(data)
    columns = k // MX_BLOCK + -(k // MX_BLOCK) % SCALE_COLUMNS
    heights = sorted({n + -n % SCALE_ROWS, n + -n % PADDED_SCALE_ROWS})
    # AITER also views the same bytes with a row for each row of tiles.
    shapes: list[tuple[int, ...]] = [
        shape for rows in heights for shape in ((rows, columns), (rows // SCALE_ROWS, columns * SCALE_ROWS))
    ]
    if scale.shape not in shapes:
        wanted = " or ".join(str([rows, columns]) for rows in heights)
        raise SpecError(f"scale has shape {list(scale.shape)}; for N = {n} and K = {k} it must be {wanted}")
    rows = heights[shapes.index(tuple(scale.shape)) // 2]
    plain = data.view(torch.uint8).reshape(n // 16, k // 32, 16, 16).transpose(1, 2)
    tiles = scale.view(torch.uint8).reshape(rows // SCALE_ROWS, columns // SCALE_COLUMNS, 4, 16, 2, 2)
    scales = tiles.permute(0, 5, 3, 1, 4, 2).reshape(rows, columns)[:n, : k // MX_BLOCK]
    return Quantized(_copied(plain, n, k // 2), _copied(scales, *scales.shape), "mxfp4")


def _sizes(data: torch.Tensor) -> tuple[int, int]:
    if data.dim() != 2 or data.shape[0] % N_MULTIPLE or 2 * data.shape[1] % K_MULTIPLE:
        raise SpecError(
            f"data has shape {list(data.shape)}; AITER's layout needs [N, K / 2], "
            f"with N a multiple of {N_MULTIPLE} and K of {K_MULTIPLE}"
        )
    return data.shape[0], 2 * data.shape[1]


def _copied(view: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    return view.clone(memory_format=torch.contiguous_format).view(rows, columns)
