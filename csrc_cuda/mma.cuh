// Tensor-core instructions of one warp.
#pragma once
#include "formats.cuh"

// Lane l is in quad l / 4, at place l % 4. It holds, with p = 2 * place:
//   A (16 x 16)  x: [quad][p, p + 1]   y: [quad + 8][p, p + 1]   z, w: the same at columns + 8
//   B (16 x 8)   x: [p, p + 1][quad]   y: the same at rows + 8
//   D (16 x 8)   value[e]: [quad + 8 * (e / 2)][p + e % 2]
struct alignas(16) Accumulator16x8 {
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

// Rows of A over 32 values of k, from one vector per lane and row: eight consecutive values. That is not the
// instruction's order of k, but B's vectors are in the same, so no lane needs another's data.
template <int kRows>
struct VectorFragment;

template <>
struct VectorFragment<16> {
  uint4 first, second;

  // From rows quad and quad + 8.
  static INLINE VectorFragment from(const uint4 (&v)[2]) {
    return {{v[0].x, v[1].x, v[0].y, v[1].y}, {v[0].z, v[1].z, v[0].w, v[1].w}};
  }

  template <class Format>
  INLINE void multiply(Accumulator16x8& d, Accumulator16x8& /*spare*/, uint4 b) const {
    mma_m16n8k16(Format{}, d, first, {b.x, b.y});
    mma_m16n8k16(Format{}, d, second, {b.z, b.w});
  }

  static INLINE void collect(Accumulator16x8&, const Accumulator16x8&) {}
};

// In half the registers: rows 8 to 15 hold the second 16 values of k. Their sums are right in the spare
// accumulator, and those of rows 0 to 7 in the main one; the other half of each means nothing.
template <>
struct VectorFragment<8> {
  uint4 both;

  static INLINE VectorFragment from(const uint4 (&v)[1]) { return {{v[0].x, v[0].z, v[0].y, v[0].w}}; }

  template <class Format>
  INLINE void multiply(Accumulator16x8& d, Accumulator16x8& spare, uint4 b) const {
    mma_m16n8k16(Format{}, d, both, {b.x, b.y});
    mma_m16n8k16(Format{}, spare, both, {b.z, b.w});
  }

  static INLINE void collect(Accumulator16x8& d, const Accumulator16x8& spare) {
    d.value[0] += spare.value[2], d.value[1] += spare.value[3];
  }
};
