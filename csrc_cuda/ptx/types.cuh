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

constexpr bool kHasClusters = __CUDA_ARCH__ >= 900, kHasDependentLaunch = __CUDA_ARCH__ >= 900;

template <bool kFirst, class First, class Second>
struct Choice {
  using Type = First;
};
template <class First, class Second>
struct Choice<false, First, Second> {
  using Type = Second;
};
template <bool kFirst, class First, class Second>
using Either = typename Choice<kFirst, First, Second>::Type;

template <class First, class Second>
constexpr bool kIsSame = false;
template <class Both>
constexpr bool kIsSame<Both, Both> = true;

template <class To, class From>
INLINE To bit_cast(const From& value) {
  static_assert(sizeof(To) == sizeof(From), "sizes differ");
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

struct Fp16 {
  using Sum = float;
  static constexpr int kBytes = 2, kBias = 15, kMantissaBits = 10;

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
  static INLINE u32 round(float low, float high) {
    if constexpr (__CUDA_ARCH__ < 800) return round(low) | u32(round(high)) << 16;
    u32 bits;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
  }
};

struct Bf16 {
  using Sum = float;
  static constexpr int kBytes = 2, kBias = 127, kMantissaBits = 7;

  static INLINE float to_float(u16 bits) { return __uint_as_float(u32(bits) << 16); }
  static INLINE u16 round(float value) {
    if constexpr (__CUDA_ARCH__ < 800) {
      const u32 bits = __float_as_uint(value);
      return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
    u16 bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
  }
  static INLINE u32 round(float low, float high) {
    if constexpr (__CUDA_ARCH__ < 800) return round(low) | u32(round(high)) << 16;
    u32 bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
  }
};

struct Int8 {
  using Sum = int;
  static constexpr int kBytes = 1;

  static INLINE u32 round(float value) {
    int saturated;
    asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(saturated) : "f"(value));
    return saturated & 0xff;
  }
};

struct E4m3 {
  using Sum = float;
  static constexpr int kBytes = 1, kBias = 7, kMantissaBits = 3;
};

// A type that is known only at run time. That costs a few instructions per element, and saves a compilation
// per combination.
enum class ElementFormat : int { kFp16, kBf16, kFp32, kInt32 };

// Eight neighbours in a row.
template <class Value>
struct alignas(16) Run {
  Value value[8];
};
