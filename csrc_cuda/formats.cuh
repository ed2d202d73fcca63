// Scalar types and element formats. No toolkit header is included anywhere, so NVRTC alone builds the
// kernels.
#pragma once

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define INLINE __device__ __forceinline__

constexpr int kWarpSize = 32;
constexpr int kVectorBytes = 16;  // the widest load of one lane

struct Fp16 {
  static INLINE float to_float(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
  static INLINE u16 round(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
  }
};

struct Bf16 {
  static INLINE float to_float(u16 bits) { return __uint_as_float(u32(bits) << 16); }
  static INLINE u16 round(float value) {
    u16 bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
  }
};

// A weight format says how many weights one 16-byte vector holds, and turns each run of eight of them into
// the activations' 16-bit format.
template <class Format>
struct DenseWeights {
  using Activation = Format;
  static constexpr int kPerVector = 8;
  static INLINE uint4 decode(uint4 vector, int /*run*/) { return vector; }
};
