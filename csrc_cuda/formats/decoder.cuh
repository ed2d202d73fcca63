// What a format is to a GEMM kernel: one policy, its decoder, which says how a group's scales are loaded and
// how a vector is decoded with them. Decoding is exact, and happens in registers. The kernel families decide
// when to load, and know no format by name.
//
// A vector is 16 stored bytes of one row. A run is 16 bytes of the type that the tensor cores multiply. A
// group is the values along K that share a scale. Scales that do not change along K (per tensor, per channel,
// a global scale) are no business of a decoder: the epilogue applies them.
//
//   To                  the type that the tensor cores multiply: Fp16, Bf16 or Int8
//   kPerVector, kRuns   the values in a vector, and the runs that they become
//   decode(v, scales)   those runs, in the order of K
//
//   kGroup              the values in a group, or 0 if no scale changes along K
//   kScaleBytes         the size of one stored scale
//   load_scales(scale, row, group)
//                       one word with all that is needed by a vector that starts in this group: one scale,
//                       the two of a vector with two groups, or a scale and a zero point. It only loads, so
//                       nothing waits for memory until the word is used.
//   kAppliesScales      whether `decode` applies that word. If not, the kernel multiplies each group's
//   factor(scales)      accumulators by this factor, in fp32.
//
//   quick_run(v, index, scales)
//                       one run, in whichever order is quickest to decode: that of K, or with
//   kCrossed            the pairs (0, 4), (1, 5), (2, 6), (3, 7). Then `Crossed` decodes the other operand.
//   gathered_run(words, index, scales)
//                       one run of a lane's registers for wgmma. Word i of `words` has a quarter of vector i,
//                       two values out of every eight. A run thus spans 32 values of K, and takes the scales
//                       of those.
//
//   kHasShortcut        whether the three decoding functions are quicker as `f<true>`, which is right only
//   are_usual(scales)   for usual scales. This tests an array of words, in every lane of the warp.
//   are_usual(x, y)     The same for two words that are full of scales, as those lie in memory.
//
// A new format is a header beside this one, a line in formats/all.cuh, and a row in kernels/scheme.py.
#pragma once
#include "ptx/bits.cuh"
#include "ptx/memory.cuh"

template <int kCount>
struct Runs {
  uint4 of[kCount];
};

// A tensor of scales, as [rows][groups along K].
struct Scale {
  const char* data;              // null for none
  i64 row_stride, block_stride;  // in bytes
  int row_shift;                 // 2^row_shift rows share a scale

  INLINE const char* address(int row, int group) const {
    return data + (row >> row_shift) * row_stride + group * block_stride;
  }
  // An fp32 scale, or 1 if there are none.
  INLINE float at(int row, int group = 0) const {
    return data ? __uint_as_float(load_element<4>(address(row, group))) : 1;
  }
};

// The group in which a row's vector starts.
template <class Decoder>
constexpr INLINE u32 first_group(u32 vector) {
  constexpr int kGroup = Decoder::kGroup, kPerVector = Decoder::kPerVector;
  return kGroup > kPerVector ? vector / (kGroup / kPerVector) : vector * (kPerVector / kGroup);
}

// The defaults, for a decoder `Self` with no groups that has only `To`, `kPerVector`, `kRuns` and `decode`.
template <class Self>
struct DecoderDefaults {
  static constexpr int kGroup = 0, kScaleBytes = 0;
  static constexpr bool kAppliesScales = false, kCrossed = false, kHasShortcut = false;

  static INLINE u32 load_scales(const Scale&, int /*row*/, int /*group*/) { return 0; }
  static INLINE float factor(u32 /*scales*/) { return 1; }

  template <bool kUsual = false>
  static INLINE uint4 quick_run(uint4 v, int index, u32 scales) {
    return Self::template decode<kUsual>(v, scales).of[index];
  }
  template <bool kUsual = false>
  static INLINE uint4 gathered_run(uint4 words, int index, u32 scales) {
    return Self::template decode<kUsual>(words, scales).of[index];
  }

  template <class... Words>
  static INLINE bool are_usual(const Words&...) {
    return false;
  }
};

constexpr int kScaleBlock = 128;  // values of K

// A format with no scales of its own, given one in fp32 for each block of K, as DeepSeek's FP8 has.
template <class Decoder>
struct BlockScaled : Decoder {
  static constexpr int kGroup = kScaleBlock, kScaleBytes = 4;

  static INLINE u32 load_scales(const Scale& scale, int row, int group) {
    return __float_as_uint(scale.at(row, group));
  }
  static INLINE float factor(u32 scales) { return __uint_as_float(scales); }
};
