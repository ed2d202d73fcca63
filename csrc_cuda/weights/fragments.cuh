// Weights in the packing "fragments" of docs/formats.md, for the kernels that take them by lines
// (weights/lines.cuh).
//
// A piece is 1024 bytes of codes for 16 rows: a line of four-bit codes, or half a line of bytes. They lie in
// the order of the instruction's registers, so each lane loads two vectors. The piece's scales follow, as
// [quad][group][upper or lower row], and then its zero points in the same order.
#pragma once
#include "weights/lines.cuh"

// One lane's registers for a line.
template <class Policy, int kLength = kDecodedLine>
struct FragmentLine {
  using Decoder = Policy;
  static constexpr int kPieceSteps = 32 / Decoder::kBits, kPieces = kLength / 16 / kPieceSteps,
                       kCodeBytes = 1024;
  static constexpr int kGroupSteps = Decoder::kGroup / 16 < kPieceSteps ? Decoder::kGroup / 16 : kPieceSteps;
  static constexpr int kGroups = kPieceSteps / kGroupSteps;
  static constexpr int kScaleBytes = 2 * kGroups * Decoder::kScaleBytes;  // of a quad, in a piece
  static constexpr int kZeroBytes = 2 * kGroups * Decoder::kHasZeros;
  static constexpr int kPieceBytes = kCodeBytes + 8 * (kScaleBytes + kZeroBytes);

  uint4 codes[2 * kPieces];
  Words<kScaleBytes> scales[kPieces];
  Words<kZeroBytes> zeros[kPieces];

  // `load(words, piece, offset)` fills `Words` from a piece of the line.
  template <class Load>
  INLINE void read(Load load) {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      load(scales[piece], piece, kCodeBytes + quad_index() * kScaleBytes);
      if constexpr (kZeroBytes > 0)
        load(zeros[piece], piece, kCodeBytes + 8 * kScaleBytes + quad_index() * kZeroBytes);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        Words<kVectorBytes> vector;
        load(vector, piece, (i * kWarpSize + lane_index()) * kVectorBytes);
        codes[2 * piece + i] = bit_cast<uint4>(vector);
      }
    }
  }

  // From global memory, where a group's lines follow each other.
  INLINE void load(const char* group, u32 line) {
    const char* const from = group + u64(line) * kPieces * kPieceBytes;
    read([&](auto& words, int piece, int offset) {
      load_words_once(words, from + piece * kPieceBytes + offset);
    });
  }

  template <bool kUsual>
  INLINE uint4 step(int index) const {
    const ScalePair pair = scales_of(index);
    if constexpr (Decoder::kBits == 4) {
      return Decoder::template alternating<kUsual>(word_of(codes[index / 4], index % 4), pair);
    } else {
      const uint4 v = codes[index / 2];
      uint4 pairs = Decoder::template alternating<kUsual>(index % 2 ? v.z : v.x, index % 2 ? v.w : v.y, pair);
      typename Decoder::template Watch<kUsual> upper, lower;
      upper.see(pairs.x), upper.see(pairs.z), lower.see(pairs.y), lower.see(pairs.w);
      pairs.z = upper.mended(pairs.z), pairs.w = lower.mended(pairs.w);
      return pairs;
    }
  }

  INLINE float factor(int half, int group) const {
    return Decoder::factor(scales_of(group * kGroupSteps).halves >> 16 * half & 0xffff);
  }

  // The packing's second tensor comes in place of the scales. It has a byte for bf16, and one for fp16.
  static INLINE u32 load_usual_flag(const Scale& flags) {
    return Decoder::kHasShortcut && flags.data
               ? load_element<1>(flags.data + kIsSame<typename Decoder::To, Fp16>)
               : 0;
  }

 private:
  template <int kBytes>
  static INLINE u32 two_bytes(const Words<kBytes>& words, int group) {
    return permute_bytes(words.of[group / 2], 0, group % 2 ? 0x4342 : 0x4140);
  }

  INLINE ScalePair scales_of(int step) const {
    const int piece = step / kPieceSteps, group = step % kPieceSteps / kGroupSteps;
    const Words<kScaleBytes>& own = scales[piece];
    ScalePair pair = {};
    if constexpr (Decoder::kScaleBytes == 1) pair.halves = two_bytes(own, group);
    if constexpr (Decoder::kScaleBytes == 2) pair.halves = own.of[group];
    if constexpr (Decoder::kScaleBytes == 4)
      pair.wide[0] = own.of[2 * group], pair.wide[1] = own.of[2 * group + 1];
    if constexpr (kZeroBytes > 0) pair.zeros = two_bytes(zeros[piece], group);
    return pair;
  }
};

// In shared memory, the pieces of a line are kPieceStride bytes apart.
template <class Policy, int kPieceStride, int kLength = kDecodedLine, bool kUsual = false>
class FragmentWeights {
  using Line = FragmentLine<Policy, kLength>;

 public:
  using Decoder = Policy;
  using Shortcut = FragmentWeights<Policy, kPieceStride, kLength, true>;
  static constexpr int kPieces = Line::kPieces, kPieceBytes = Line::kPieceBytes;
  static constexpr int kRowBytes = kPieces * kPieceBytes / kWarpRows;
  static constexpr int kBlock = kUsual || Decoder::kAppliesScales ? 0 : Decoder::kGroup;
  static constexpr bool kPacked = true, kHasShortcut = Decoder::kHasShortcut;
  static constexpr float kGain = kUsual ? Decoder::kShortcutGain : 1;

  static INLINE u32 load_usual_flag(const Scale& flags) { return Line::load_usual_flag(flags); }

  INLINE FragmentWeights(const Scale&, const WarpTile&) {}

  INLINE void read(u32 address, int /*line*/) {
    line.read([&](auto& words, int piece, int offset) {
      load_shared_words(words, address + piece * kPieceStride + offset);
    });
  }

  INLINE Runs<2> run(int index) const {
    return {{line.template step<kUsual>(2 * index), line.template step<kUsual>(2 * index + 1)}};
  }

  INLINE float factor(int half, int block) const { return line.factor(half, block); }

 private:
  Line line;
};
