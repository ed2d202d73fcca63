// Stores a warp's results in a 16-bit format by TMA, which writes them while the warp multiplies its next
// tile. Each of its output buffers takes a piece of 64 columns.
//
// The bias is null or a vector in that format. So are the epilogue's tensors, or they have aligned rows, and
// N is a multiple of 8. They are loaded in whole lines, and reach the accumulators' order through the buffer.
// A gated epilogue has no tensors.
#pragma once
#include "hopper/output.cuh"
#include "ptx/tma.cuh"

// TMA would write past the end of a group, into the next one's rows. There a warp copies a box from its
// buffer itself: the vectors that lie within so many rows and columns.
template <int kRows, int kRowBytes>
INLINE void store_part_of_box(u32 buffer, const Matrix& out, TensorMap::Corner at, int rows, int columns) {
  constexpr int kVectors = kRowBytes / kVectorBytes, kAtOnce = kWarpSize / kVectors;
  if (lane_index() == 0) wait_until_stores_are_read<0>();  // as the buffers' next users count on a new one
  const int vector = lane_index() % kVectors, column = at.x + 8 * vector;
#pragma unroll 1
  for (int row = lane_index() / kVectors; row < min(kRows, rows - at.y) && column < columns; row += kAtOnce) {
    *reinterpret_cast<uint4*>(out.data + 2 * ((at.y + row) * out.row_stride + column)) =
        load_shared(buffer + swizzled<kRowBytes>(row, vector));
  }
}

// Made before the tile is multiplied. Meanwhile `fetch_tensors` brings the first kEarly into registers, and
// the others into L2.
template <class Config>
class TmaOutput {
  using Format = typename Config::Result;
  static constexpr int kBuffers = Config::kOutputBuffers, kSums = Config::Epilogue::kSums;
  static constexpr int kFragments = Config::kColumns / 8 / kSums;  // of the result
  static constexpr bool kInterleaved = kSums > Config::Epilogue::kSides;
  static constexpr int kEarly = Config::kEarlyTensors;
  static constexpr int kPieces = (kFragments + 7) / 8, kTensors = EpilogueFunction::kTensors;
  static_assert(!kTensors || kFragments % 8 == 0, "a tensor may be the result, so pieces must not overlap");

 public:
  INLINE TmaOutput(const BiasEpilogue& epilogue, const char* bias_vector, const WarpTile& tile, u32 member)
      : epilogue(epilogue), tile(tile), member(member) {
#pragma unroll
    for (int i = 0; i < kPieces * kSums; ++i) {
      const int first = 8 * first_fragment(i / kSums), second = i % kSums;
      const int column = tile.column + (kInterleaved ? 2 * first + 64 * second : first) + 2 * lane_index();
      const int stored = column + (kInterleaved ? 0 : second * tile.side_columns);
      bias[i / kSums][second] =
          bias_vector && column < tile.columns ? load_element<4>(bias_vector + 2 * stored) : 0;
    }
  }

  INLINE void fetch_tensors() {
#pragma unroll
    for (int t = 0; t < kTensors; ++t) {
      const Rows rows = rows_of(t);
#pragma unroll
      for (int i = 0; i < 4 * kPieces; ++i) {
        if (64 * (i / 4) >= rows.columns) break;
        if (t < kEarly) {
          early[t][i / 4].of[i % 4] = load_global(rows.of[i % 4] + 64 * (i / 4));
        } else {
          prefetch_to_l2(rows.of[i % 4] + 64 * (i / 4));
        }
      }
    }
  }

  template <class Fragments>
  INLINE void store(Fragments fragment, u32 buffers, int& turn, const TensorMap& out) const {
    // Vector v of row r is in place v ^ r % 8.
    const u32 lane = threadIdx.x % kWarpSize;
    const u32 as_loaded = lane / 8 * 128 + (lane % 8 ^ lane / 8) * kVectorBytes;
    const u32 as_fragments = lane % 16 * 128 + (lane / 16 ^ lane % 8) * kVectorBytes;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const u32 buffer = buffers + turn++ % kBuffers * kOutputBufferBytes;
      if (lane == 0) wait_until_stores_are_read<kBuffers - 1>();
      __syncwarp();
      Piece tensors[kTensors + 1];
#pragma unroll
      for (int t = 0; t < kTensors; ++t) tensors[t] = t < kEarly ? early[t][piece] : load(t, piece);
#pragma unroll
      for (int t = 0; t < kTensors; ++t) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          store_shared((buffer + as_loaded ^ i % 2 * 64) + 512 * i, tensors[t].of[i]);
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 4; ++i) tensors[t].of[i] = load_matrices<false>(buffer + as_fragments ^ 32 * i);
        __syncwarp();
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        u32 packed[4];
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const uint2 pairs = results(fragment, piece, 2 * i + j, tensors);
          packed[2 * j] = pairs.x, packed[2 * j + 1] = pairs.y;
        }
        store_matrices<false>(buffer + as_fragments ^ 32 * i, {packed[0], packed[1], packed[2], packed[3]});
      }
      fence_for_copy_engine();
      __syncwarp();
      const TensorMap::Corner at = {(tile.column >> kInterleaved) + 8 * first_fragment(piece), tile.row,
                                    int(member)};
      if (Config::Scheduler::kGrouped && tile.row + kWarpRows > tile.rows) {
        store_part_of_box<kWarpRows, kLineBytes>(buffer, epilogue.out, at, tile.rows,
                                                 tile.columns >> kInterleaved);
      } else if (lane == 0) {
        out.store(buffer, at);
      }
    }
  }

 private:
  struct Piece {
    uint4 of[4];
  };

  // Fragment j of a piece of the result, as a pair for each of the lane's rows.
  template <class Fragments>
  INLINE uint2 results(Fragments fragment, int piece, int j, const Piece (&tensors)[kTensors + 1]) const {
    const u32 place = threadIdx.x % 4;
    Accumulator<float> sums[kSums];
#pragma unroll
    for (int s = 0; s < kSums; ++s) {
      const int first = first_fragment(piece), own = kInterleaved ? 2 * j + s : j;
      sums[s] = fragment(kInterleaved ? 2 * first + own : first + own + s * kFragments);
      const u32 pair = __shfl_sync(~0u, bias[piece][kInterleaved ? own / 8 : s], own % 8 * 4 + place);
#pragma unroll
      for (int e = 0; e < 4; ++e) sums[s].value[e] += Format::to_float(pair >> e % 2 * 16);
    }
    const auto result = [&](int e) {
      float values[kSums + kTensors];
#pragma unroll
      for (int s = 0; s < kSums; ++s)
        values[s] = kInterleaved ? sums[e % 2].value[e / 2 * 2 + s] : sums[s].value[e];
#pragma unroll
      for (int t = 0; t < kTensors; ++t)
        values[kSums + t] = Matrix::widened<Format>(tensors[t].of[j / 2]).value[j % 2 * 4 + e];
      return EpilogueFunction::of(values);
    };
    const auto pair = [&](int half) {
      const u32 own = Format::round(result(2 * half), result(2 * half + 1));
      if constexpr (!kInterleaved) return own;
      // The lane at place t has made columns t and t + 4, and needs 2t and 2t + 1.
      return permute_bytes(__shfl_sync(~0u, own, 2 * place, 4), __shfl_sync(~0u, own, 2 * place + 1, 4),
                           place < 2 ? 0x5410 : 0x7632);
    };
    return {pair(0), pair(1)};
  }

  // A last piece overlaps the one before it.
  static constexpr INLINE int first_fragment(int piece) {
    return 8 * piece < kFragments - 8 ? 8 * piece : kFragments - 8;
  }

  // This lane's first vector in each of its four rows, and the columns left from there.
  struct Rows {
    const u16* of[4];
    int columns;
  };

  INLINE Rows rows_of(int tensor) const {
    const Matrix matrix = epilogue.tensor(tensor, {0, member});
    const int column = tile.column + threadIdx.x % 8 * 8, row = tile.row + threadIdx.x % kWarpSize / 8;
    Rows rows = {{}, tile.columns - column};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      rows.of[i] = reinterpret_cast<const u16*>(matrix.data) + column +
                   min(row + 4 * i, tile.rows - 1) * matrix.row_stride;
    return rows;
  }

  // What lies past the edge is never stored.
  INLINE Piece load(int tensor, int piece) const {
    const Rows rows = rows_of(tensor);
    Piece loaded;
#pragma unroll
    for (int i = 0; i < 4 && 64 * piece < rows.columns; ++i)
      loaded.of[i] = load_global(rows.of[i] + 64 * piece);
    return loaded;
  }

  const BiasEpilogue& epilogue;
  const WarpTile& tile;
  u32 member, bias[kPieces][kSums];
  Piece early[kEarly + 1][kPieces];
};

// Stands in where TMA does not store.
struct NoTmaOutput {
  INLINE NoTmaOutput(const BiasEpilogue&, const char*, const WarpTile&, u32) {}
  INLINE void fetch_tensors() {}
};
