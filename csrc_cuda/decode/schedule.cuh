// Which weights a block of the decode kernel reads, and in what order.
//
// Rows are numbered as the epilogue wants them: see `weight_row` in epilogue/gated.cuh. The grid's x divides
// the rows of b evenly, and its y splits K. A block cuts its rows into tiles of at most 16, and its split of
// K into chunks; one tile of one chunk is a stage. A band is the few tiles whose accumulators are in
// registers together. The order is: for each band, each chunk, each tile.
#pragma once
#include "ptx/types.cuh"

constexpr int kTileRows = 16, kTileHalves = kTileRows / 8;

struct DecodeOperands {
  const char *a, *b;
  i64 a_stride;                 // in bytes
  i64 pair_stride, odd_offset;  // the same, to the next row of b but one, and from an even row to the next
  int m, n, k;
};

// Filled in by `partition` in kernels/decode.py.
struct DecodePartition {
  int k_split;  // values of K for each block of a cluster
  int tile_rows;
  int chunk;            // values of K
  int pitch;            // bytes from one row of a stage to the next
  int stages;           // in the ring
  int early_stages;     // copied before the previous kernel has finished: 0 unless b is prepared
  int prefetch_stages;  // fetched into L2 meanwhile
};

// A block's rows are whole results, each of kSums.
template <class Weights, int kBandTiles, int kSums>
struct DecodeSchedule {
  const DecodeOperands& operands;
  const DecodePartition& partition;
  int begin, end;      // this block's rows
  int k_begin, k_end;  // and its split of K

  static INLINE int split() { return blockIdx.y; }
  static INLINE int splits() { return gridDim.y; }

  INLINE DecodeSchedule(const DecodeOperands& operands, const DecodePartition& partition)
      : operands(operands), partition(partition) {
    const u32 results = u32(operands.n) / kSums, own = results / gridDim.x,
              longer_blocks = results % gridDim.x;
    begin = kSums * (blockIdx.x * own + min(blockIdx.x, longer_blocks));
    end = begin + kSums * (own + (blockIdx.x < longer_blocks));
    k_begin = split() * partition.k_split;
    k_end = min(k_begin + partition.k_split, operands.k);
  }

  INLINE int band_rows() const { return kBandTiles * partition.tile_rows; }
  INLINE int tile_rows(int row) const { return min(partition.tile_rows, end - row); }
  INLINE int chunk_length(int k) const { return min(partition.chunk, k_end - k); }
  INLINE u32 stage_bytes() const { return partition.tile_rows * partition.pitch; }
  static INLINE int bytes_of(int weights) { return u32(weights) / Weights::kPerVector * kVectorBytes; }

  // A place in the sequence of stages.
  struct Cursor {
    int band, row, k;
  };

  INLINE Cursor first() const { return {begin, begin, k_begin}; }
  INLINE bool done(Cursor at) const { return at.band >= end; }

  INLINE Cursor next(Cursor at) const {
    const int row = at.row + partition.tile_rows, k = at.k + partition.chunk, band = at.band + band_rows();
    if (row < min(band, end)) return {at.band, row, at.k};
    if (k < k_end) return {at.band, at.band, k};
    return {band, band, k_begin};
  }

  INLINE int row_bytes(Cursor at) const { return bytes_of(chunk_length(at.k)); }
  INLINE const char* source(Cursor at, int row_in_tile) const {
    const u32 row = at.row + row_in_tile;
    const i64 offset = kSums == 1 ? row * operands.odd_offset
                                  : row / 2 * operands.pair_stride + row % 2 * operands.odd_offset;
    return operands.b + offset + bytes_of(at.k);
  }
};
