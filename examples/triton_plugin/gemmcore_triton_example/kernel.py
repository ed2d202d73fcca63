"""out = a @ b.T + bias. Each program owns one tile of the result, with fp32 accumulators."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["m", "n"])  # type: ignore[untyped-decorator]
def matmul(
    a: tl.tensor,
    b: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    out_stride: tl.tensor,
    tile_m: tl.constexpr,
    tile_n: tl.constexpr,
    tile_k: tl.constexpr,
) -> None:
    rows = (tl.program_id(1).to(tl.int64) * tile_m + tl.arange(0, tile_m))[:, None]
    columns = (tl.program_id(0).to(tl.int64) * tile_n + tl.arange(0, tile_n))[None, :]
    total = tl.zeros((tile_m, tile_n), tl.float32)
    start = 0
    while start < k:
        ks = start + tl.arange(0, tile_k)
        x = tl.load(a + rows * a_stride + ks[None, :], mask=(rows < m) & (ks[None, :] < k), other=0)
        w = tl.load(b + columns * b_stride + ks[:, None], mask=(columns < n) & (ks[:, None] < k), other=0)
        total = tl.dot(x, w, total)
        start += tile_k
    if bias is not None:
        total += tl.load(bias + columns, mask=columns < n).to(tl.float32)
    tl.store(
        out + rows * out_stride + columns, total.to(out.dtype.element_ty), mask=(rows < m) & (columns < n)
    )
