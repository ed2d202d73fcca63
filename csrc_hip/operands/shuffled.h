// The tiled kernel's dense weights that `prepare` has shuffled into MFMA's order (docs/formats.md). They go
// straight to each wave's registers, a contiguous KB at a time.
#pragma once
#include "isa/memory.h"
#include "operands/stage.h"

template <int kTiles>
class ShuffledOperand {
 public:
  using Argument = Stored;
  using Lds = Stage<B, 0, true>;

  INLINE ShuffledOperand(Lds& stage, const Stored& from, const auto& rows, int /*k_begin*/, int wave_row)
      : stage(stage) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int row = rows.row(wave_row + tile * kTileSize + Matrices::row());
      own[tile] = from.codes.data + rows.member * from.codes.member_stride + B::row_offset(from, row) +
                  B::k_offset(Matrices::vector(0, 0) * Matrices::kVectorK);
    }
  }

  INLINE void load(int k, int end) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const bool inside = Matrices::vector(step, 0) * Matrices::kVectorK < end - k;
      const i64 offset = i64(k + step * Matrices::kStepK) * B::kRowMultiple * (Operand::kBits / 8);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile)
        next[tile][step] = ::load(reinterpret_cast<const u16*>(own[tile] + offset), inside);
    }
  }

  INLINE void commit(int /*k*/, int /*end*/) {
#pragma unroll
    for (int i = 0; i < kTiles * kSteps; ++i) current[i / kSteps][i % kSteps] = next[i / kSteps][i % kSteps];
  }

  INLINE Fragment read(int /*wave_row*/, int tile, int step) const { return {{current[tile][step]}}; }

  Lds& stage;

 private:
  const u8* own[kTiles];
  Vector next[kTiles][kSteps], current[kTiles][kSteps];
};
