// One stage of an operand in shared memory: how a CTA fills it, and how a warp reads fragments from it.
#pragma once
#include "ptx/memory.cuh"
#include "ptx/sync.cuh"

// A matrix of rows by K, as lines that are as contiguous as its layout allows.
struct Lines {
  const char* data;
  i64 stride, element_stride;  // in bytes
  int width;                   // of the widest aligned load: 16 or 4 bytes, or 0 for single elements
};

// Ragged lines are unaligned, or strided, or end within a vector. sm_75 has no cp.async, and loads by
// registers.
enum class Loads { kAsync, kRagged, kByRegisters, kRaggedByRegisters };

// kLines of kLineBytes. With its 16-byte vectors numbered in order, the low three bits choose the banks.
// ldmatrix reads one vector from each of eight lines, so those bits are XORed with whatever tells such lines
// apart.
template <int kLines, int kLineBytes>
struct SwizzledLines {
  static constexpr int kVectors = kLineBytes / kVectorBytes, kBytes = kLines * kLineBytes;

  static constexpr INLINE u32 offset(u32 line, u32 vector) {
    const u32 index = line * kVectors + vector;
    return (index ^ (kVectors >= 8 ? line % 8 : index / 8 % kVectors)) * kVectorBytes;
  }
};

// kRows by kDepthBytes of K. The lines are its rows; or with kTransposed, which needs 16-bit elements, its
// values of k.
template <int kRows, int kDepthBytes, int kElementBytes, bool kTransposed>
struct TileFragments {
  static_assert(!kTransposed || kElementBytes == 2, "ldmatrix transposes only 16-bit elements");
  static constexpr int kDepth = kDepthBytes / kElementBytes;
  static constexpr int kLines = kTransposed ? kDepth : kRows;
  static constexpr int kLineBytes = kTransposed ? kRows * kElementBytes : kDepthBytes;
  using Layout = SwizzledLines<kLines, kLineBytes>;
  static constexpr int kBytes = Layout::kBytes;

  // A fragment is 16 rows by one step of 32 bytes: four matrices of 8 rows by 16 bytes. mma takes A's rows
  // first, and B's, which make two fragments, steps first. This is where a lane finds the first of its
  // warp's.
  template <bool kRowsFirst>
  static INLINE u32 lane_offset(int warp_row, int warp_step) {
    const int matrix = lane_index() / 8, line = lane_index() % 8;
    const int row = warp_row + 8 * (kRowsFirst ? matrix % 2 : matrix / 2);
    const int half_step = 2 * warp_step + (kRowsFirst ? matrix / 2 : matrix % 2);
    return kTransposed ? Layout::offset(8 * half_step + line, row / 8)
                       : Layout::offset(row + line, half_step);
  }

  // `row` and `step` count from the warp's first, and share no bits with those, so XOR adds them.
  static INLINE uint4 fragment(u32 stage, u32 lane_offset, int row, int step) {
    const int line = kTransposed ? 16 * step : row, vector = kTransposed ? row / 8 : 2 * step;
    return load_matrices<kTransposed>(stage + (lane_offset ^ vector * kVectorBytes) + line * kLineBytes);
  }
};

// Such a tile, filled with the operand as it is stored.
template <int kRows, int kDepthBytes, int kElementBytes, bool kTransposed, int kThreads, Loads kLoads>
class OperandTile : public TileFragments<kRows, kDepthBytes, kElementBytes, kTransposed> {
  using Base = TileFragments<kRows, kDepthBytes, kElementBytes, kTransposed>;
  using Layout = typename Base::Layout;
  static constexpr int kDepth = Base::kDepth, kLines = Base::kLines, kLineBytes = Base::kLineBytes;
  static constexpr int kLinesPerCopy = kThreads / Layout::kVectors;

 public:
  static constexpr int kCopies = (kLines + kLinesPerCopy - 1) / kLinesPerCopy;  // for each thread

  // Of a matrix with `rows` rows, from `first_row` on, and from k_begin to k_end.
  INLINE OperandTile(const Lines& lines, i64 batch_offset, int first_row, int rows, int k_begin, int k_end)
      : lines(lines) {
    const int first_line = (kTransposed ? k_begin : first_row) + own_line();
    const int first_element =
        (kTransposed ? first_row : k_begin) + own_vector() * (kVectorBytes / kElementBytes);
    from = lines.data + batch_offset + first_line * lines.stride + first_element * lines.element_stride;
    lines_left = (kTransposed ? k_end : rows) - first_line;
    bytes_left = ((kTransposed ? rows : k_end) - first_element) * kElementBytes;
  }

  // Starts this thread's copies `first` to `last` of the next stage. Zeros stand in for what lies past an
  // edge.
  INLINE void copy(u32 stage, int first, int last) {
    if constexpr (kLoads == Loads::kRagged || kLoads == Loads::kRaggedByRegisters) {
      if (first == 0) copy_ragged(stage);
    } else {
#pragma unroll
      for (int i = first; i < last; ++i) {
        const bool inside = has_copy() && i * kLinesPerCopy < lines_left && bytes_left > 0;
        if constexpr (kLoads == Loads::kByRegisters) {
          held[i] = inside ? load_global(source(i)) : uint4{};
        } else if (has_copy()) {
          cp_async_or_zeros<kVectorBytes>(destination(stage, i), source(i), inside);
        }
      }
    }
  }

  // After a stage's last copy, and before the barrier.
  INLINE void finish_stage(u32 stage) {
    if (kLoads == Loads::kByRegisters && has_copy()) {
#pragma unroll
      for (int i = 0; i < kCopies; ++i) store_shared(destination(stage, i), held[i]);
    }
    from += kDepth * (kTransposed ? lines.stride : lines.element_stride);
    (kTransposed ? lines_left : bytes_left) -= kTransposed ? kDepth : kDepthBytes;
  }

 private:
  static INLINE int own_line() { return threadIdx.x / Layout::kVectors; }
  static INLINE int own_vector() { return threadIdx.x % Layout::kVectors; }
  static INLINE bool has_copy() { return kLines >= kLinesPerCopy || own_line() < kLines; }

  INLINE const char* source(int i) const { return from + i * kLinesPerCopy * lines.stride; }

  static INLINE u32 destination(u32 stage, int i) {
    const int lines = i * kLinesPerCopy;  // the swizzle repeats every eight
    return stage + Layout::offset(own_line() + lines % 8, own_vector()) + lines / 8 * 8 * kLineBytes;
  }

  INLINE void copy_ragged(u32 stage) const {
#pragma unroll 1
    for (int i = 0; i < kCopies && has_copy(); ++i) {
      const int bytes = i * kLinesPerCopy < lines_left ? min(max(bytes_left, 0), kVectorBytes) : 0;
      const char* const start = source(i);
      const u32 to = destination(stage, i);
      if (kLoads == Loads::kRagged && lines.width == kVectorBytes && bytes % kVectorBytes == 0) {
        cp_async_or_zeros<kVectorBytes>(to, start, bytes);
        continue;
      }
      if (kLoads == Loads::kRagged && lines.width && bytes % 4 == 0) {
#pragma unroll
        for (int at = 0; at < kVectorBytes; at += 4) cp_async_or_zeros<4>(to + at, start + at, at < bytes);
        continue;
      }
      u32 words[4] = {};
#pragma unroll
      for (int at = 0; at < kVectorBytes; at += kElementBytes) {
        if (at < bytes)
          words[at / 4] |= load_element<kElementBytes>(start + at / kElementBytes * lines.element_stride)
                           << at % 4 * 8;
      }
      store_shared(to, uint4{words[0], words[1], words[2], words[3]});
    }
  }

  const Lines& lines;
  const char* from;
  int lines_left, bytes_left;
  uint4 held[kCopies];
};
