// Which weights a block of the decode kernel reads, and in what order.
//
// The grid's x shares the rows of b evenly, and its y shares K. A block cuts its rows into tiles of at most
// 16, and its part of K into chunks; one tile of one chunk is a stage. Tiles are taken in groups: for each
// group, each chunk, each tile.
#pragma once
#include "ptx/types.cuh"

constexpr int kTileRows = 16;

struct DecodeOperands {
  const char *a, *b;
  i64 a_stride, b_stride;  // in bytes
  int m, n, k;
};

// Filled in by `partition` in decode.py.
struct DecodePartition {
  int k_share;  // values of k for each block of a cluster
  int tile_rows;
  int chunk;            // values of k
  int pitch;            // bytes from one row of a stage to the next
  int stages;           // in the ring
  int early_stages;     // copied before the previous kernel has finished: 0 unless b is prepared
  int prefetch_stages;  // fetched into L2 meanwhile
};

template <class Weights, int kGroupTiles>
struct DecodeSchedule {
  const DecodeOperands& operands;
  const DecodePartition& partition;
  int begin, end;      // this block's rows
  int k_begin, k_end;  // and its part of each

  static INLINE int split() { return blockIdx.y; }
  static INLINE int splits() { return gridDim.y; }

  INLINE DecodeSchedule(const DecodeOperands& operands, const DecodePartition& partition)
      : operands(operands), partition(partition) {
    const u32 share = u32(operands.n) / gridDim.x, longer_shares = u32(operands.n) % gridDim.x;
    begin = blockIdx.x * share + min(blockIdx.x, longer_shares);
    end = begin + share + (blockIdx.x < longer_shares);
    k_begin = split() * partition.k_share;
    k_end = min(k_begin + partition.k_share, operands.k);
  }

  INLINE int group_rows() const { return kGroupTiles * partition.tile_rows; }
  INLINE int tile_rows(int row) const { return min(partition.tile_rows, end - row); }
  INLINE int chunk_length(int k) const { return min(partition.chunk, k_end - k); }
  INLINE u32 stage_bytes() const { return partition.tile_rows * partition.pitch; }
  static INLINE int bytes_of(int weights) { return u32(weights) / Weights::kPerVector * kVectorBytes; }

  // A place in the sequence of stages.
  struct Cursor {
    int group, row, k;
  };

  INLINE Cursor first() const { return {begin, begin, k_begin}; }
  INLINE bool done(Cursor at) const { return at.group >= end; }

  INLINE Cursor next(Cursor at) const {
    const int row = at.row + partition.tile_rows, k = at.k + partition.chunk, group = at.group + group_rows();
    if (row < min(group, end)) return {at.group, row, at.k};
    if (k < k_end) return {at.group, at.group, k};
    return {group, group, k_begin};
  }

  INLINE int row_bytes(Cursor at) const { return bytes_of(chunk_length(at.k)); }
  INLINE const char* source(Cursor at, int row_in_tile) const {
    return operands.b + (at.row + row_in_tile) * operands.b_stride + bytes_of(at.k);
  }
};
