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

// Brings one row's group scales to a quad, well ahead of the lines that need them. The lane at place t loads
// those of every fourth line from t on, four lines ahead, and passes them round.
template <class Decoder, class Tensors = GroupedScale>
class ScaleQueue {
  static constexpr int kGroup = Decoder::kGroup, kSlotLength = kGroup > kRunLength ? kGroup : kRunLength;
  static constexpr int kSlots = kGroup ? kDecodedLine / kSlotLength : 1;

 public:
  struct Line {
    GroupScales slots[kSlots];

    INLINE GroupScales of_run(int run) const { return slots[run * kSlots / kLineRuns]; }
  };

  INLINE ScaleQueue(const Tensors& tensors, const WarpTile& tile, int row)
      : tensors(tensors), tile(tile), row(row) {
    fetch(0);
  }

  // For each line in turn, by the whole warp.
  INLINE void advance(int line) {
    if (kGroup == 0 || line % 4) return;
    current = fetched;
    fetch(line + 4);
  }

  // That line's scales, for the row of a given quad.
  INLINE Line of_line(int line, int quad = quad_index()) const {
    Line found = {};
#pragma unroll
    for (int i = 0; i < kSlots && kGroup; ++i) {
      const int holder = 4 * quad + line % 4;
      found.slots[i].scale = __shfl_sync(~0u, current.slots[i].scale, holder);
      if (Decoder::kHasZeros || kGroup < kRunLength)
        found.slots[i].other = __shfl_sync(~0u, current.slots[i].other, holder);
    }
    return found;
  }

 private:
  // Past the end of K the last scales stand in, as the activations are zero there.
  INLINE void fetch(int line) {
    if constexpr (kGroup > 0) {
      const int first = (tile.first_line + (line + lane_index() % 4) * tile.line_step) * kSlots;
#pragma unroll
      for (int i = 0; i < kSlots; ++i) {
        const int slot = min(first + i, u32(tile.k - 1) / kSlotLength);
        fetched.slots[i] = Decoder::load_scales(tensors, row, slot * (kSlotLength / kGroup));
      }
    }
  }

  const Tensors& tensors;
  const WarpTile& tile;
  int row;
  Line current = {}, fetched = {};
};
