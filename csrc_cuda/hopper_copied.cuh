// A warp's results in a 16-bit format, through the copy engine, which writes them while the warp multiplies
// its next tile. Each of kBuffers takes a piece of 64 columns.
//
// The bias is null or a vector in that format. So are the epilogue's tensors, or they have aligned rows, and
// N is a multiple of 8. They are loaded in whole lines, and reach the sums' order through the buffer.
#pragma once
#include "hopper_output.cuh"
#include "tensor_copy.cuh"

// Made before the tile is multiplied, when it loads the bias and the first kEarly tensors into registers.
template <class Format, int kBuffers, int kFragments, int kEarly>
class CopiedOutput {
  static constexpr int kPieces = (kFragments + 7) / 8, kTensors = EpilogueFunction::kTensors;
  static_assert(!kTensors || kFragments % 8 == 0, "a tensor may be the result, so pieces must not overlap");

 public:
  INLINE CopiedOutput(const BiasEpilogue& epilogue, const WarpTile& tile, u32 batch)
      : epilogue(epilogue), tile(tile), batch(batch) {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const int column = tile.column + 8 * first_fragment(piece) + 2 * lane_index();
      bias[piece] =
          epilogue.bias.data && column < tile.columns ? load_element<4>(epilogue.bias.data + 2 * column) : 0;
#pragma unroll
      for (int t = 0; t < kTensors; ++t) {
        if (t < kEarly) {
          early[t][piece] = load(t, piece);
        } else if (lane_index() < 16 && tile.column + 64 * piece < tile.columns) {
          prefetch_to_l2(address(t, lane_index(), 64 * piece));
        }
      }
    }
  }

  template <class Fragments>
  INLINE void store(Fragments fragment, u32 buffers, int& turn, const TensorMap& out) const {
    const int lane = lane_index();
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const u32 buffer = buffers + turn++ % kBuffers * kOutputBufferBytes;
      const auto place = [&](int row, int vector) {
        return buffer + row * 128 + (vector ^ row % 8) * kVectorBytes;
      };
      if (lane == 0) wait_until_stores_are_read<kBuffers - 1>();
      __syncwarp();
      Piece tensors[kTensors + 1];
#pragma unroll
      for (int t = 0; t < kTensors; ++t) tensors[t] = t < kEarly ? early[t][piece] : load(t, piece);
#pragma unroll
      for (int t = 0; t < kTensors; ++t) {
#pragma unroll
        for (int i = 0; i < 4; ++i) store_shared(place(4 * i + lane / 8, lane % 8), tensors[t].of[i]);
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 4; ++i)
          tensors[t].of[i] = load_matrices<false>(place(lane % 16, 2 * i + lane / 16));
        __syncwarp();
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        u32 packed[4];
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const Accumulator<float> sums = fragment(first_fragment(piece) + 2 * i + j);
          const u32 pair = __shfl_sync(~0u, bias[piece], 4 * (2 * i + j) + lane % 4);
          const auto result = [&](int e) {
            float values[1 + kTensors] = {sums.value[e] + Format::to_float(pair >> e % 2 * 16)};
#pragma unroll
            for (int t = 0; t < kTensors; ++t)
              values[1 + t] = Matrix::widened<Format>(tensors[t].of[i]).value[4 * j + e];
            return EpilogueFunction::of(values);
          };
          packed[2 * j] = Format::round(result(0), result(1)),
                     packed[2 * j + 1] = Format::round(result(2), result(3));
        }
        store_matrices(place(lane % 16, 2 * i + lane / 16), {packed[0], packed[1], packed[2], packed[3]});
      }
      fence_for_copy_engine();
      __syncwarp();
      if (lane == 0) out.store(buffer, {tile.column + 8 * first_fragment(piece), tile.row, int(batch)});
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

  INLINE const u16* address(int tensor, int row, int column) const {
    const Matrix matrix = epilogue.tensor(tensor, {0, batch});
    return reinterpret_cast<const u16*>(matrix.data) +
           min(tile.row + row, tile.rows - 1) * matrix.row_stride + tile.column + column;
  }

  INLINE Piece load(int tensor, int piece) const {
    const int column = 64 * piece + lane_index() % 8 * 8;
    Piece loaded = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (tile.column + column < tile.columns)
        loaded.of[i] = load_global(address(tensor, 4 * i + lane_index() / 8, column));
    }
    return loaded;
  }

  const BiasEpilogue& epilogue;
  const WarpTile& tile;
  u32 batch, bias[kPieces];
  Piece early[kEarly + 1][kPieces];
};

// Stands in where the copy engine does not store.
struct NoCopiedOutput {
  INLINE NoCopiedOutput(const BiasEpilogue&, const WarpTile&, u32) {}
};
