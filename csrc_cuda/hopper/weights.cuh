// How a warp of the Hopper kernel turns a line of narrow weights, 128 values of k, into wgmma's registers.
//
// `read` starts a line. Then `decode` gives the four steps of each half, and `factor` a block's scale for the
// lane's upper or lower row, where the decoder has not applied it.
#pragma once
#include "formats/decoders.cuh"
#include "hopper/math.cuh"

// A lane's scale bytes for one row, four to a line. The lane at place t loads those of every fourth line from
// t on, four lines ahead, and passes them round its quad.
class MxScaleQueue {
 public:
  INLINE MxScaleQueue(const Scale& scale, const WarpTile& tile, int half) : scale(scale) {
    const int block = 4 * (tile.first_line + lane_index() % 4);
    from = scale.address(tile.lane_row(half), block);
    left = tile.k / kMxBlock - block;
    fetch();
  }

  INLINE u32 of_line(int line) {
    if (line % 4 == 0) {
      current = fetched[0] | fetched[1] << 8 | fetched[2] << 16 | fetched[3] << 24;
      fetch();
    }
    return __shfl_sync(~0u, current, line, 4);
  }

 private:
  INLINE void fetch() {
    fetched[0] = fetched[1] = fetched[2] = fetched[3] = 0;
    if (left >= 4 && scale.block_stride == 1 && u64(from) % 4 == 0) {
      fetched[0] = load_element<4>(from);
    } else if (left > 0) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i < left) fetched[i] = load_element<1>(from + i * scale.block_stride);
      }
    }
    from += 16 * scale.block_stride, left -= 16;
  }

  const Scale& scale;
  const char* from;
  int left;
  u32 current = 0, fetched[4];
};

// The same for fp32 scales, one to a line.
class BlockScaleQueue {
 public:
  INLINE BlockScaleQueue(const Scale& scale, const WarpTile& tile, int half)
      : scale(scale), tile(tile), row(tile.lane_row(half)), next(fetch(0)) {}

  INLINE u32 of_line(int line) {
    const float now = next;
    next = fetch(line + 1);
    return __float_as_uint(now);
  }

 private:
  // With more splits than lines, even the first may lie past the end of K.
  INLINE float fetch(int line) const {
    return scale.at(row, min(tile.first_line + line, (tile.k - 1) / kScaleBlock));
  }

  const Scale& scale;
  const WarpTile& tile;
  int row;
  float next;
};

struct NoScaleQueue {
  INLINE NoScaleQueue(const Scale&, const WarpTile&, int) {}
  INLINE u32 of_line(int) { return 0; }
};

INLINE u32 byte_of(u32 word, int index) { return permute_bytes(word, 0, 0x4440 + index); }

// Of every 8 values, wgmma wants the lane at place t of its quad to have values 2t and 2t + 1. So the whole
// quad reads each vector, and picks from it.
template <class Decoder, class Queue>
class PlainWeights {
  static constexpr int kRowBytes = 128 / Decoder::kPerVector * kVectorBytes;

 public:
  using To = typename Decoder::To;
  template <int kRows>
  using Operand = HopperOperand<kRows, 1, kRowBytes, false, true>;
  static constexpr bool kHasShortcut = false;
  using Shortcut = PlainWeights;

  INLINE PlainWeights(const Scale& scale, const WarpTile& tile)
      : queues{{scale, tile, 0}, {scale, tile, 1}} {}

  INLINE void read(u32 rows, int line) {
    const u32 row = threadIdx.x % kWarpgroupThreads / kWarpSize * 16 + lane_index() / 4;
    own = rows + row * kRowBytes + (kRowBytes == 64 ? row / 2 % 4 : row % 8) * kVectorBytes;
    scales[0] = queues[0].of_line(line), scales[1] = queues[1].of_line(line);
    if constexpr (Decoder::kIsMx) usual = Decoder::are_usual(scales[0], scales[1]);
  }

  INLINE Runs<4> decode(int half) const {
    const uint4 words[] = {gather(own, half), gather(own + 8 * kRowBytes, half)};
    return usual ? decode<true>(words, half) : decode<false>(words, half);
  }

  INLINE float factor(int row, int block) const {
    return Decoder::kIsMx ? E8m0::to_float(byte_of(scales[row], block)) : __uint_as_float(scales[row]);
  }

 private:
  // This lane's 16 values of half a line of one row. `first` is the row's first vector, swizzled.
  static INLINE uint4 gather(u32 first, int half) {
    constexpr int kVectors = kRowBytes / 2 / kVectorBytes;
    const u32 place = lane_index() % 4, selector = Decoder::kIsMx ? 0x40 + 0x11 * place : 0x10 + 0x22 * place;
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
      if constexpr (Decoder::kIsMx) {
        return Decoder::template in_order<kUsual>(i ? words[row].y : words[row].x,
                                                  byte_of(scales[row], 2 * half + i));
      } else {
        return Decoder::decode(words[row]).of[i];
      }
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

// MXFP4 in the layout "fragments" of docs/formats.md: each word is one lane's registers for one step, and the
// scales come through the ring with the codes.
template <class Decoder, bool kUsual = false>
class FragmentWeights {
  static constexpr int kCodeBytes = 1024, kGroupBytes = kCodeBytes + 64;  // of 16 rows

 public:
  using To = typename Decoder::To;
  template <int kRows>
  using Operand = HopperOperand<kRows, 8, kGroupBytes / 16, false, true, 16>;
  static constexpr bool kHasShortcut = true;
  using Shortcut = FragmentWeights<Decoder, true>;

  INLINE FragmentWeights(const Scale&, const WarpTile&) {}

  INLINE void read(u32 rows, int /*line*/) {
    const u32 group = rows + threadIdx.x % kWarpgroupThreads / kWarpSize * kGroupBytes;
    scales = load_shared_pair(group + kCodeBytes + lane_index() / 4 * 8);
#pragma unroll
    for (int i = 0; i < 2; ++i) words[i] = load_shared(group + (i * kWarpSize + lane_index()) * kVectorBytes);
  }

  INLINE Runs<4> decode(int half) const {
    const auto step = [&](u32 word, int block) {
      const u32 both_rows = permute_bytes(half ? scales.y : scales.x, 0, block ? 0x4342 : 0x4140);
      return Decoder::template alternating<kUsual>(word, both_rows);
    };
    const uint4 v = words[half];
    return {{step(v.x, 0), step(v.y, 0), step(v.z, 1), step(v.w, 1)}};
  }

  INLINE float factor(int row, int block) const {
    return E8m0::to_float(byte_of(block < 2 ? scales.x : scales.y, block % 2 * 2 + row));
  }

 private:
  uint4 words[2];
  uint2 scales;
};
