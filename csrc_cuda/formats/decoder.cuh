// What a format is to a GEMM kernel: one policy, its decoder, which says how a group's scales are loaded and
// how codes are decoded with them, in registers. The kernel families decide when to load, and know no format
// by name.
//
// A vector is 16 stored bytes of one row. A run is 16 bytes of the type that the tensor cores multiply, and a
// pair is two of its values in one register. A group is the values along K that share a scale. Scales that do
// not change along K (per tensor, per channel, a global scale) are no business of a decoder: the epilogue
// applies them.
//
// A format's header defines its codes, and `Widening` (formats/widening.cuh) makes a decoder of those:
//
//   To                    the type that the tensor cores multiply: Fp16 or Bf16
//   kBits                 of a code: 4 or 8
//   widen(word)           for 4 bits: the pairs of codes (0, 4), (1, 5), (2, 6) and (3, 7) of a word
//   widen(word, i)        for 8 bits: the pair in bytes i and i + 1
//   Factors<kUsual>       is made from a ScalePair. Its `apply<half>(pair)` finishes what `widen` gave.
//
//   kGroup                the values in a group, or 0 if no scale changes along K
//   kScaleBytes           the size of one stored scale
//   kHasZeros             whether a group also has a zero point, of one byte
//   kAppliesScales        whether `Factors<false>` applies the scales. If not, the kernel multiplies each
//   factor(scale)         group's accumulators by this, in fp32.
//
//   kHasShortcut          whether there is a quicker `Factors<true>`, which applies the scales. It is right
//   is_usual(scale)       only for these. A packing has a flag that says whether all of a weight's are.
//   kShortcutGain         what the shortcut's sums must be multiplied by, to be those of the other way
//   kLosesNan             whether `Factors<false>` makes a number of NaN, which `NanWatch` then mends
//
// A new format is a header beside this one, a line in formats/all.cuh, and a row in kernels/scheme.py.
#pragma once
#include "ptx/bits.cuh"
#include "ptx/memory.cuh"

template <int kCount>
struct Runs {
  uint4 of[kCount];
};

// A tensor of scales or of zero points, as [rows][groups along K].
struct Scale {
  const char* data;                             // null for none
  i64 row_stride, block_stride, expert_stride;  // in bytes
  int row_shift;                                // 2^row_shift rows share a scale

  INLINE void move_to(int expert) { data += expert * expert_stride; }

  INLINE const char* address(int row, int group) const {
    return data + (row >> row_shift) * row_stride + group * block_stride;
  }
  // An fp32 scale, or 1 if there are none.
  INLINE float at(int row, int group = 0) const {
    return data ? __uint_as_float(load_element<4>(address(row, group))) : 1;
  }
};

// A weight's scales along K, and the zero points that go with them.
struct GroupedScale : Scale {
  Scale zeros;
};

// All that one row needs for 32 values of K, as it was loaded: nothing waits for memory until it is used.
struct GroupScales {
  u32 scale;
  u32 other;  // the zero point; or with groups of 16, the next scale
};

// The scales of two groups, which are those of two rows or follow each other along K.
struct ScalePair {
  u32 halves;  // one in each, unless they are fp32
  u32 zeros;   // likewise
  u32 wide[2];

  static INLINE ScalePair of(GroupScales first, GroupScales second) {
    return {permute_bytes(first.scale, second.scale, 0x5410),
            permute_bytes(first.other, second.other, 0x5410),
            {first.scale, second.scale}};
  }
};

// The group in which a row's vector starts.
template <class Decoder>
constexpr INLINE u32 first_group(u32 vector) {
  constexpr int kGroup = Decoder::kGroup, kPerVector = Decoder::kPerVector;
  if constexpr (kGroup > kPerVector) return vector / (kGroup / kPerVector);
  return kGroup ? vector * (kPerVector / max(kGroup, 1)) : 0;
}

// What a format with no groups need not say.
struct Ungrouped {
  static constexpr int kGroup = 0, kScaleBytes = 0;
  static constexpr bool kHasZeros = false, kAppliesScales = false, kHasShortcut = false, kLosesNan = false;
  static constexpr float kShortcutGain = 1;

  static INLINE float factor(u32 /*scale*/) { return 1; }
  static INLINE bool is_usual(u32 /*scale*/) { return false; }
};

constexpr int kScaleBlock = 128;  // values of K

// A decoder with no scales of its own, given one in fp32 for each block of K, as DeepSeek's FP8 has.
template <class Decoder>
struct BlockScaled : Decoder {
  static constexpr int kGroup = kScaleBlock, kScaleBytes = 4;

  static INLINE GroupScales load_scales(const Scale& scale, int row, int group) {
    return {__float_as_uint(scale.at(row, group))};
  }
  static INLINE float factor(u32 scale) { return __uint_as_float(scale); }
};
