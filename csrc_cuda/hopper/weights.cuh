// How a warp of the Hopper kernel turns a line of quantised weights, 128 values of K, into wgmma's registers.
// Both ways are generic over the format (formats/decoder.cuh).
//
// `read` starts a line. Then `decode` gives the four steps of each half, and `factor` a group's scale for the
// lane's upper or lower row, where the decoder has not applied it.
#pragma once
#include "hopper/math.cuh"
#include "hopper/scale_queues.cuh"

// Weights as they are stored. Of every 8 values, wgmma wants the lane at place t of its quad to have values
// 2t and 2t + 1. So the whole quad reads each vector, and picks from it.
template <class Policy>
class PlainWeights {
  using Queue = ScaleQueue<Policy>;
  static constexpr int kRowBytes = kDecodedLine / Policy::kPerVector * kVectorBytes;
  static_assert(kRowBytes == 64 || kRowBytes == 128, "values have four or eight bits");

 public:
  using Decoder = Policy;
  template <int kRows>
  using Operand = HopperOperand<kRows, 1, kRowBytes, false, true>;
  static constexpr bool kHasShortcut = false;  // it tests each line's scales instead
  using Shortcut = PlainWeights;

  INLINE PlainWeights(const Scale& scale, const WarpTile& tile)
      : queues{{scale, tile, 0}, {scale, tile, 1}} {}

  INLINE void read(u32 rows, int line) {
    const u32 row = threadIdx.x % kWarpgroupThreads / kWarpSize * 16 + lane_index() / 4;
    own = rows + row * kRowBytes + (kRowBytes == 64 ? row / 2 % 4 : row % 8) * kVectorBytes;
    scales[0] = queues[0].of_line(line), scales[1] = queues[1].of_line(line);
    usual = Decoder::are_usual(scales[0], scales[1]);
  }

  INLINE Runs<4> decode(int half) const {
    const uint4 words[] = {gather(own, half), gather(own + 8 * kRowBytes, half)};
    return usual ? decode<true>(words, half) : decode<false>(words, half);
  }

  INLINE float factor(int row, int group) const { return Decoder::factor(Queue::of_run(scales[row], group)); }

 private:
  // This lane's 16 values of half a line of one row. `first` is the row's first vector, swizzled.
  static INLINE uint4 gather(u32 first, int half) {
    constexpr int kVectors = kRowBytes / 2 / kVectorBytes;
    const u32 place = lane_index() % 4,
              selector = kRowBytes == 64 ? 0x40 + 0x11 * place : 0x10 + 0x22 * place;
    u32 words[4] = {};
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const uint4 v = load_shared(first ^ (half * kVectors + i) * kVectorBytes);
      words[i] = permute_bytes(permute_bytes(v.x, v.y, selector), permute_bytes(v.z, v.w, selector), 0x5410);
    }
    return {words[0], words[1], words[2], words[3]};
  }

  template <bool kUsual>
  INLINE Runs<4> decode(const uint4 (&words)[2], int half) const {
    const auto run = [&](int row, int i) {
      return Decoder::template gathered_run<kUsual>(words[row], i, Queue::of_run(scales[row], 2 * half + i));
    };
    Runs<4> steps;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint4 x = run(0, i), y = run(1, i);
      steps.of[2 * i] = {x.x, y.x, x.y, y.y}, steps.of[2 * i + 1] = {x.z, y.z, x.w, y.w};
    }
    return steps;
  }

  Queue queues[2];
  u32 own, scales[2];
  bool usual = false;
};

// Weights in a packing such as "fragments" of docs/formats.md. A piece is one warp's rows of a line: each
// word is one lane's registers for one step, and the scales come through the ring with the codes.
template <class Packing, bool kUsual = false>
class FragmentWeights {
  static_assert(Packing::kRows == 16 && Packing::kDepth == kDecodedLine,
                "a piece is a warp's part of a line");

 public:
  using Decoder = typename Packing::Decoder;
  template <int kRows>
  using Operand = HopperOperand<kRows, 8, Packing::kBytes / Packing::kRows, false, true, Packing::kRows>;
  static constexpr bool kHasShortcut = Decoder::kHasShortcut;
  using Shortcut = FragmentWeights<Packing, true>;

  static INLINE u32 load_usual_flag(const Scale& flags) { return Packing::load_usual_flag(flags); }

  INLINE FragmentWeights(const Scale&, const WarpTile&) {}

  INLINE void read(u32 rows, int /*line*/) {
    const u32 piece = rows + threadIdx.x % kWarpgroupThreads / kWarpSize * Packing::kBytes;
    scales = load_shared_pair(piece + Packing::scales_offset(lane_index()));
#pragma unroll
    for (int i = 0; i < 2; ++i) words[i] = load_shared(piece + Packing::codes_offset(lane_index(), i));
  }

  INLINE Runs<4> decode(int half) const {
    const auto step = [&](int i) {
      return Packing::template decode<kUsual>(words[half], scales, 4 * half + i);
    };
    return {{step(0), step(1), step(2), step(3)}};
  }

  INLINE float factor(int row, int group) const { return Packing::factor(scales, row, group); }

 private:
  uint4 words[2];
  uint2 scales;
};
