// How the kernels for quantised weights read them: a warp takes 16 rows, a line of K at a time, and decodes
// them straight into the registers of mma's or wgmma's A. It is generic over the format
// (formats/decoder.cuh).
//
// A line is 128 values. It has four runs of 32, and a run is two steps of the instruction. A policy for one
// layout (weights/plain.cuh, weights/fragments.cuh) lives for one tile, and has:
//
//   Decoder
//   kRowBytes            of shared memory, for one row of a line
//   kPacked              whether the 16 rows lie there as one piece. If not, see `swizzled`.
//   read(address, line)  starts on a line. It must be called for each in turn.
//   run(i)               the two steps of a run, which must be asked for in order
//   kBlock               0, or the values of K whose sums the kernel must multiply by
//   factor(half, i)      this, for the lane's upper (0) or lower (1) row and the line's i-th such block
//   kGain                what the finished sums must be multiplied by
//   kHasShortcut         whether `Shortcut` is a quicker policy, for weights whose scales are all usual.
//   load_usual_flag      This reads on the device whether they are, as a graph or a plan outlives a reload.
//
// With kLength = 64, a policy for weights of one byte takes half a line at a time, as if that were a line.
#pragma once
#include "formats/decoder.cuh"
#include "ptx/sync.cuh"

constexpr int kDecodedLine = 128, kRunLength = 32, kLineRuns = kDecodedLine / kRunLength;
constexpr int kWarpRows = 16;

// What a warp knows of its 16 rows of a tile.
struct WarpTile {
  int row, column;       // its first
  int rows, columns, k;  // where its GEMM ends
  int first_line, line_step;
  int row_offset,
      side_columns;  // from the first side to its rows, and to the columns' second: epilogue/gated.cuh

  INLINE int lane_row(int half) const { return row_offset + min(row + 8 * half + quad_index(), rows - 1); }

  template <int kColumns, int kSides>
  INLINE int column_at(u32 index) const {
    const bool is_second = kSides == 2 && index >= kColumns / 2;
    return is_second * side_columns + min(column + int(index) - is_second * (kColumns / 2), columns - 1);
  }
};

// Where a row's vector lies among rows of kRowBytes in shared memory, as TMA's swizzles have it.
template <int kRowBytes>
constexpr INLINE u32 swizzled(u32 row, u32 vector) {
  return row * kRowBytes +
         (vector ^ (kRowBytes < 128 ? row * kRowBytes / 128 % (kRowBytes / kVectorBytes) : row % 8)) *
             kVectorBytes;
}

// An array of things that `make(index)` makes. Indices must be constants once loops are unrolled.
template <class Thing, int kCount>
struct Several {
  Thing first;
  Several<Thing, kCount - 1> others;

  template <class Make>
  INLINE Several(Make make, int index = 0) : first(make(index)), others(make, index + 1) {}

  INLINE Thing& operator[](int index) {
    if constexpr (kCount == 1) {
      return first;
    } else {
      return index == 0 ? first : others[index - 1];
    }
  }
};
template <class Thing>
struct Several<Thing, 0> {
  template <class Make>
  INLINE Several(Make, int) {}
};

// Brings the group scales of a quad's two rows to it, well ahead of the lines that need them. The lane at
// place t loads those of every fourth line from t on, four lines ahead, and passes them round.
template <class Decoder>
class ScaleQueue {
  static constexpr int kGroup = Decoder::kGroup, kSlotLength = kGroup > kRunLength ? kGroup : kRunLength;
  static constexpr int kSlots = kGroup ? kDecodedLine / kSlotLength : 1;
  static constexpr int kPerWord = kGroup ? 4 / Decoder::kScaleBytes : 1, kWords = (kSlots - 1) / kPerWord + 1;
  static constexpr bool kHasOthers = Decoder::kHasZeros || (kGroup && kGroup < kRunLength);

 public:
  // A line's GroupScales, side by side.
  struct Line {
    u32 scales[kWords], others;

    // Unless the scales are bytes, the run must be a constant.
    INLINE GroupScales of_run(u32 run) const {
      const u32 slot = run * kSlots / kLineRuns, word = scales[kWords > 1 ? slot / kPerWord : 0];
      const u32 scale = kPerWord == 1   ? word
                        : kPerWord == 2 ? permute_bytes(word, 0, 0x4410 + 0x22 * (slot % 2))
                                        : permute_bytes(word, 0, 0x4440 + slot);
      return {scale, permute_bytes(others, 0, 0x4440 + slot)};
    }

    template <class Change>
    INLINE Line each_word(Change change) const {
      Line changed = {};
#pragma unroll
      for (int i = 0; i < kWords; ++i) changed.scales[i] = change(scales[i]);
      if (kHasOthers) changed.others = change(others);
      return changed;
    }
  };

  INLINE ScaleQueue(const GroupedScale& tensors, const WarpTile& tile)
      : tensors(tensors), tile(tile), rows{tile.lane_row(0), tile.lane_row(1)} {
    fetch(0);
  }

  // For each line in turn, by the whole warp. Only every fourth touches what is being fetched: even a copy of
  // those registers would wait for memory.
  INLINE void next(u32 line, Line (&found)[2]) {
    if constexpr (kGroup > 0) {
      if (line % 4 == 0) take_fetched(0), take_fetched(1), fetch(line + 4);
      const int holder = 4 * quad_index() + line % 4;
#pragma unroll
      for (int half = 0; half < 2; ++half)
        found[half] = current[half].each_word([&](u32 word) { return __shfl_sync(~0u, word, holder); });
    }
  }

 private:
  INLINE void take_fetched(int half) {
    Line packed = {};
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      packed.scales[i / kPerWord] += fetched[half][i].scale << i % kPerWord * (32 / kPerWord);
      packed.others += fetched[half][i].other << 8 * i;
    }
    current[half] = packed.each_word([](u32 word) { return kept(word); });
  }

  // Past the end of K the last scales stand in, as the activations are zero there.
  INLINE void fetch(int line) {
    if constexpr (kGroup > 0) {
      const int first = (tile.first_line + (line + lane_index() % 4) * tile.line_step) * kSlots;
#pragma unroll
      for (int i = 0; i < 2 * kSlots; ++i) {
        const int slot = min(first + i / 2, u32(tile.k - 1) / kSlotLength);
        fetched[i % 2][i / 2] = Decoder::load_scales(tensors, rows[i % 2], slot * (kSlotLength / kGroup));
      }
    }
  }

  const GroupedScale& tensors;
  const WarpTile& tile;
  int rows[2];
  Line current[2] = {};
  GroupScales fetched[2][kSlots] = {};
};
