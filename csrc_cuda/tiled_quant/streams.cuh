// One thread's part in copying every kLineStep-th line of an operand to shared memory, by cp.async.
//
// Each keeps a pointer that moves from line to line. Computed from the line's number, the addresses would
// take more instructions than decoding the weights does.
#pragma once
#include "weights/lines.cuh"

// kCount plain rows from `first` on, by kThreads threads. Zeros stand in past the end of K, and rows from
// `end` on are not copied.
template <int kCount, int kRowBytes, int kThreads, int kLineStep>
class RowStream {
  static constexpr int kVectors = kRowBytes / kVectorBytes, kAtOnce = kThreads / kVectors;

 public:
  INLINE RowStream(const char* data, i64 stride, int row_offset, int first, int end, const WarpTile& tile)
      : pass_stride(kAtOnce * stride) {
    const int row = threadIdx.x % kThreads / kVectors, vector = threadIdx.x % kVectors;
    from =
        data + (row_offset + first + row) * stride + i64(tile.first_line) * kRowBytes + vector * kVectorBytes;
    own = kept(swizzled<kRowBytes>(row, vector));
    rows_left = kept(min(end - first, kCount) - row);
    end_line = kept(u32(tile.k - vector * (kDecodedLine / kVectors) + kDecodedLine - 1) / kDecodedLine);
  }

  INLINE void copy(u32 to, int line) {
    const char* source = from;
#pragma unroll
    for (int i = 0; i < kCount; i += kAtOnce, source += pass_stride) {
      const u32 swizzle = swizzled<kRowBytes>(i, 0) - i * kRowBytes;
      cp_async_if(i < rows_left, to + (own ^ swizzle) + i * kRowBytes, source, line < end_line);
    }
    from += kLineStep * kRowBytes;
  }

 private:
  const char* from;
  i64 pass_stride;
  u32 own;
  int rows_left, end_line;
};

// A group of rows in a packing, whose line is kBytes, by a warp. Past the end of N the last group stands in.
template <int kBytes, int kLineStep>
class PieceStream {
 public:
  INLINE PieceStream(const char* data, i64 stride, int row_offset, int first, int end, const WarpTile& tile)
      : own(kept(lane_index() * kVectorBytes)) {
    from = data + u32(row_offset + min(first, end - 1)) / kWarpRows * stride + i64(tile.first_line) * kBytes +
           own;
  }

  INLINE void copy(u32 to, int /*line*/) {
    constexpr int kAtOnce = kWarpSize * kVectorBytes;
#pragma unroll
    for (int at = 0; at < kBytes; at += kAtOnce)
      cp_async_if(at + kAtOnce <= kBytes || own < kBytes - at, to + own + at, from + at, true);
    from += kLineStep * kBytes;
  }

 private:
  const char* from;
  u32 own;
};

// One row's fp32 scale of each line, or 1 if it has none.
template <int kLineStep>
class ScaleStream {
 public:
  INLINE ScaleStream(const Scale& scale, int row, int first_line)
      : from(scale.address(row, first_line)), step(kLineStep * scale.block_stride), has_any(scale.data) {}

  INLINE void copy(u32 to) {
    has_any ? cp_async_or_zeros<4>(to, from, true) : store_shared(to, __float_as_uint(1));
    from += step;
  }

 private:
  const char* from;
  i64 step;
  bool has_any;
};
