// Tensor-core instructions of one warp.
#pragma once
#include "formats.cuh"

// Lane l is in quad l / 4, at place l % 4. It holds, with p = 2 * place:
//   A (16 x 16)  x: [quad][p, p + 1]   y: [quad + 8][p, p + 1]   z, w: the same at columns + 8
//   B (16 x 8)   x: [p, p + 1][quad]   y: the same at rows + 8
//   D (16 x 8)   value[e]: [quad + 8 * (e / 2)][p + e % 2]
struct Accumulator16x8 {
  // No default initialiser: NVRTC 13.0 applies one only to the first row of an array of arrays.
  float value[4];

  static INLINE int row(int lane, int e) { return lane / 4 + 8 * (e / 2); }
  static INLINE int column(int lane, int e) { return 2 * (lane % 4) + e % 2; }
};

#define DEFINE_MMA_M16N8K16(Format, type)                                        \
  INLINE void mma_m16n8k16(Format, Accumulator16x8& d, uint4 a, uint2 b) {       \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                   \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"   \
        : "+f"(d.value[0]), "+f"(d.value[1]), "+f"(d.value[2]), "+f"(d.value[3]) \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));           \
  }
DEFINE_MMA_M16N8K16(Fp16, "f16")
DEFINE_MMA_M16N8K16(Bf16, "bf16")
#undef DEFINE_MMA_M16N8K16

// 32 values of k, from eight consecutive ones per lane: of A's rows quad and quad + 8, and of B's column
// quad. That is not the instruction's order of k, but A and B agree on it, so no lane needs another's data.
template <class Format>
INLINE void mma_m16n8k32(Accumulator16x8& d, uint4 a_upper, uint4 a_lower, uint4 b) {
  mma_m16n8k16(Format{}, d, {a_upper.x, a_lower.x, a_upper.y, a_lower.y}, {b.x, b.y});
  mma_m16n8k16(Format{}, d, {a_upper.z, a_lower.z, a_upper.w, a_lower.w}, {b.z, b.w});
}
