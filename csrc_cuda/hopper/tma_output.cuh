// Stores a warp's results in a 16-bit format by TMA, which writes them while the warp multiplies its next
// tile. Each of its output buffers takes a piece of 64 columns.
//
// The bias is null or a vector in that format. So are the epilogue's tensors, or they have aligned rows, and
// N is a multiple of 8. They are loaded in whole lines, and reach the accumulators' order through the buffer.
#pragma once
#include "hopper/output.cuh"
#include "ptx/tma.cuh"

// Made before the tile is multiplied. Meanwhile `fetch_tensors` brings the first kEarly into registers, and
// the others into L2.
template <class Config>
class TmaOutput {
  using Format = typename Config::Result;
  static constexpr int kBuffers = Config::kOutputBuffers, kFragments = Config::kColumns / 8;
  static constexpr int kEarly = Config::kEarlyTensors;
  static constexpr int kPieces = (kFragments + 7) / 8, kTensors = EpilogueFunction::kTensors;
  static_assert(!kTensors || kFragments % 8 == 0, "a tensor may be the result, so pieces must not overlap");

 public:
  INLINE TmaOutput(const BiasEpilogue& epilogue, const WarpTile& tile, u32 member)
      : epilogue(epilogue), tile(tile), member(member) {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const int column = tile.column + 8 * first_fragment(piece) + 2 * lane_index();
      bias[piece] =
          epilogue.bias.data && column < tile.columns ? load_element<4>(epilogue.bias.data + 2 * column) : 0;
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
          const Accumulator<float> acc = fragment(first_fragment(piece) + 2 * i + j);
          const u32 pair = __shfl_sync(~0u, bias[piece], 4 * (2 * i + j) + lane % 4);
          const auto result = [&](int e) {
            float values[1 + kTensors] = {acc.value[e] + Format::to_float(pair >> e % 2 * 16)};
#pragma unroll
            for (int t = 0; t < kTensors; ++t)
              values[1 + t] = Matrix::widened<Format>(tensors[t].of[i]).value[4 * j + e];
            return EpilogueFunction::of(values);
          };
          packed[2 * j] = Format::round(result(0), result(1)),
                     packed[2 * j + 1] = Format::round(result(2), result(3));
        }
        store_matrices<false>(buffer + as_fragments ^ 32 * i, {packed[0], packed[1], packed[2], packed[3]});
      }
      fence_for_copy_engine();
      __syncwarp();
      if (lane == 0) out.store(buffer, {tile.column + 8 * first_fragment(piece), tile.row, int(member)});
    }
  }

 private:
  struct Piece {
    uint4 of[4];
  };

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
  u32 member, bias[kPieces];
  Piece early[kEarly + 1][kPieces];
};

// Stands in where TMA does not store.
struct NoTmaOutput {
  INLINE NoTmaOutput(const BiasEpilogue&, const WarpTile&, u32) {}
  INLINE void fetch_tensors() {}
};
