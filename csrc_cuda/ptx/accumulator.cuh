// A warp's 16 x 8 sums, as both mma and wgmma leave them.
#pragma once
#include "ptx/types.cuh"

// Lane l is in quad l / 4, at place l % 4. Its value[e] is [quad + 8 * (e / 2)][2 * place + e % 2].
template <class Sum>
struct alignas(16) Accumulator {
  // No default initialiser: NVRTC 13.0 applies one only to the first row of an array of arrays.
  Sum value[4];

  static constexpr INLINE int row(int lane, int e) { return lane / 4 + 8 * (e / 2); }
  static constexpr INLINE int column(int lane, int e) { return 2 * (lane % 4) + e % 2; }

  INLINE Accumulator widened() const { return *this; }
};

// The same in fp16, two to a register.
struct HalfAccumulator {
  u32 pair[2];

  INLINE Accumulator<float> widened() const {
    return {{Fp16::to_float(pair[0]), Fp16::to_float(pair[0] >> 16), Fp16::to_float(pair[1]),
             Fp16::to_float(pair[1] >> 16)}};
  }
};
