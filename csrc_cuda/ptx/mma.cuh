// Tensor-core instructions of one warp: 16 rows by 8 columns by 32 bytes of K.
//
// Lane l is in quad l / 4, at place l % 4. Each of its registers is four bytes of K, from byte 4 * place on:
//   A  x: row quad   y: row quad + 8   z, w: the same, 16 bytes further
//   B  x: column quad   y: the same, 16 bytes further
#pragma once
#include "ptx/accumulator.cuh"

#define FOUR_SUMS(c) c(d.value[0]), c(d.value[1]), c(d.value[2]), c(d.value[3])
#define OPERANDS "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y)
#define DEFINE_MMA(Format, constraint, shape, types)                       \
  INLINE void mma(Format, Accumulator<Format::Sum>& d, uint4 a, uint2 b) { \
    asm("mma.sync.aligned." shape ".row.col." types                        \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : FOUR_SUMS(constraint)                                            \
        : OPERANDS);                                                       \
  }
#define DEFINE_HALF_MMA(Format, shape, types)                                                          \
  INLINE void mma(Format, HalfAccumulator& d, uint4 a, uint2 b) {                                      \
    asm("mma.sync.aligned." shape ".row.col." types " {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};" \
        : "+r"(d.pair[0]), "+r"(d.pair[1])                                                             \
        : OPERANDS);                                                                                   \
  }
DEFINE_MMA(Fp16, "+f", "m16n8k16", "f32.f16.f16.f32")
DEFINE_MMA(Bf16, "+f", "m16n8k16", "f32.bf16.bf16.f32")
DEFINE_MMA(Int8, "+r", "m16n8k32", "s32.s8.s8.s32")
DEFINE_MMA(E4m3, "+f", "m16n8k32", "f32.e4m3.e4m3.f32")
DEFINE_HALF_MMA(Fp16, "m16n8k16", "f16.f16.f16.f16")
DEFINE_HALF_MMA(E4m3, "m16n8k32", "f16.e4m3.e4m3.f16")

// sm_75 has only smaller instructions. These take 16 bytes of K: A's rows quad and quad + 8, and B.
INLINE void half_step(Fp16, Accumulator<float>& d, u32 upper, u32 lower, u32 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : FOUR_SUMS("+f")
      : "r"(upper), "r"(lower), "r"(b));
}
INLINE void half_step(Fp16, HalfAccumulator& d, u32 upper, u32 lower, u32 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3}, {%4}, {%0, %1};"
      : "+r"(d.pair[0]), "+r"(d.pair[1])
      : "r"(upper), "r"(lower), "r"(b));
}
INLINE void half_step(Int8, Accumulator<int>& d, u32 upper, u32 lower, u32 b) {
  asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%4}, {%6}, {%0, %1};\n"
      "mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%2, %3}, {%5}, {%6}, {%2, %3};"
      : FOUR_SUMS("+r")
      : "r"(upper), "r"(lower), "r"(b));
}
#undef DEFINE_HALF_MMA
#undef DEFINE_MMA
#undef OPERANDS
#undef FOUR_SUMS

// How a tiled kernel multiplies. Fragment is an Accumulator of the format's sums, or a HalfAccumulator.
template <class Format, class Fragment, bool kOnlyTuringInstructions>
struct MmaMath {
  using Operand = Format;
  using Sum = typename Format::Sum;
  using Sums = Fragment;
  static constexpr bool kTuring = kOnlyTuringInstructions;

  static INLINE void multiply(Sums& d, uint4 a, uint2 b) {
    if constexpr (kTuring) {
      half_step(Format{}, d, a.x, a.y, b.x);
      half_step(Format{}, d, a.z, a.w, b.y);
    } else {
      mma(Format{}, d, a, b);
    }
  }
};

// Rows of A over 64 bytes of K, from one vector per lane and row. That is not the instruction's order of k,
// but B's vectors are in the same, so no lane needs another's data.
template <int kRows>
struct VectorFragment;

template <>
struct VectorFragment<16> {
  uint4 first, second;

  // From rows quad and quad + 8.
  static INLINE VectorFragment from(const uint4 (&v)[2]) {
    return {{v[0].x, v[1].x, v[0].y, v[1].y}, {v[0].z, v[1].z, v[0].w, v[1].w}};
  }

  template <class Format, class Sums>
  INLINE void multiply(Sums& d, Sums& /*spare*/, uint4 b) const {
    mma(Format{}, d, first, {b.x, b.y});
    mma(Format{}, d, second, {b.z, b.w});
  }

  template <class Sums>
  static INLINE void collect(Sums&, const Sums&) {}
};

// In half the registers: rows 8 to 15 hold the second half of K. Their sums are right in the spare
// accumulator, and those of rows 0 to 7 in the main one; the other half of each means nothing.
template <>
struct VectorFragment<8> {
  uint4 both;

  static INLINE VectorFragment from(const uint4 (&v)[1]) { return {{v[0].x, v[0].z, v[0].y, v[0].w}}; }

  template <class Format, class Sums>
  INLINE void multiply(Sums& d, Sums& spare, uint4 b) const {
    mma(Format{}, d, both, {b.x, b.y});
    mma(Format{}, spare, both, {b.z, b.w});
  }

  template <class Sums>
  static INLINE void collect(Sums& d, const Sums& spare) {
    d.value[0] += spare.value[2], d.value[1] += spare.value[3];
  }
};
