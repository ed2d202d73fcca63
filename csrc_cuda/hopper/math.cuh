// How a warpgroup of the Hopper kernel multiplies one line of K, with both operands in shared memory.
//
// A policy lives for one tile. `multiply` takes the addresses of this warpgroup's rows and of the columns,
// and calls `done` once the line before has been read. `finish` follows the last wait. With kPromotes the
// accumulators must start at zero. With kHasShortcut, `Shortcut` is a quicker policy for weights whose
// scales are all usual, and `load_usual_flag` reads on the device whether they are.
#pragma once
#include "epilogue/scaled.cuh"
#include "hopper/operand.cuh"

template <class Sum, int kFragments>
INLINE void pin(Accumulator<Sum> (&acc)[kFragments]) {
#pragma unroll
  for (int i = 0; i < 4 * kFragments; ++i) pin(acc[i / 4].value[i % 4]);
}

// Promotion: adds finished partial sums to the accumulators from `first` on, with a factor for each of the
// lane's two rows.
template <int kFragments, int kAll>
INLINE void promote(Accumulator<float> (&acc)[kAll], int first, Accumulator<float> (&partial)[kFragments],
                    float upper, float lower) {
  wgmma_wait<0>();
  pin(partial);
#pragma unroll
  for (int i = 0; i < 4 * kFragments; ++i)
    acc[first + i / 4].value[i % 4] += partial[i / 4].value[i % 4] * (i % 4 < 2 ? upper : lower);
}

// wgmma on operands in `Config::Format`. With Config::kTransposedB, b is column-major.
template <class Config>
struct SharedMath {
  using Format = typename Config::Format;
  static constexpr int kRows = Config::kRows, kColumns = Config::kColumns;
  static constexpr bool kTransposedRows = Config::kTransposedB && Config::kSwapped;
  static constexpr bool kTransposedColumns = Config::kTransposedB && !Config::kSwapped;
  using Rows = HopperOperand<kRows, Format::kBytes, kLineBytes, kTransposedRows, true>;
  using Columns = HopperOperand<kColumns, Format::kBytes, kLineBytes, kTransposedColumns, false>;
  using Accumulators = Accumulator<typename Format::Sum>[kColumns / 8];
  static constexpr bool kPromotes = false, kHasShortcut = false;

  template <class Epilogue>
  INLINE SharedMath(const Epilogue&, const WarpTile&) {}

  template <class Done>
  INLINE void multiply(Accumulators& acc, u32 rows, u32 columns, int line, Done done) {
    issue(acc, rows, columns, line > 0);
    wgmma_wait<1>();
    done();
  }

  INLINE void finish(Accumulators& acc) { pin(acc); }

  template <class Some>
  static INLINE void issue(Some& acc, u32 rows, u32 columns, bool adds) {
    const u64 a = Rows::descriptor(rows), b = Columns::descriptor(columns);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      wgmma<kTransposedRows, kTransposedColumns>(Format{}, acc, a + i * Rows::kDescriptorStep,
                                                 b + i * Columns::kDescriptorStep, adds || i > 0);
    }
    wgmma_commit();
  }
};

// FP8 tensor cores keep about 14 bits of a sum, so each line's are promoted to fp32 accumulators: with
// Config::kBlockScales, times the scales of that block of K. Meanwhile the other warpgroup has the tensor
// cores. The columns go in pieces of at most 128, and those of a piece must share their scale.
template <class Config>
struct PromotingMath {
  using Shared = SharedMath<Config>;
  using Rows = typename Shared::Rows;
  using Columns = typename Shared::Columns;
  using Accumulators = typename Shared::Accumulators;
  static constexpr bool kPromotes = true, kHasShortcut = false, kBlocked = Config::kBlockScales;
  static constexpr int kPieces = Config::kColumns > 128 ? 2 : 1, kPiece = Config::kColumns / kPieces;

  INLINE PromotingMath(const ScaledEpilogue& epilogue, const WarpTile& tile)
      : scales(epilogue.scales), tile(tile) {
    memset(partial, 0, sizeof partial);
    if (kBlocked) fetch(tile.first_line);
  }

  // A line's last piece is still being multiplied while the next line is waited for.
  template <class Done>
  INLINE void multiply(Accumulators& acc, u32 rows, u32 columns, int line, Done done) {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      add_piece(acc, (piece + kPieces - 1) % kPieces);
      Shared::issue(partial, rows, columns + piece * kPiece * kLineBytes, false);
      if (piece > 0) continue;
      done();
      now = next;
      if (kBlocked) fetch(tile.first_line + line + 1);
    }
  }

  INLINE void finish(Accumulators& acc) { add_piece(acc, kPieces - 1); }

 private:
  struct Factors {
    float a[2], b[2];
  };

  INLINE void add_piece(Accumulators& acc, int piece) {
    const auto factor = [&](int row) { return kBlocked ? now.a[row] * now.b[piece] : 1.f; };
    promote(acc, piece * kPiece / 8, partial, factor(0), factor(1));
  }

  INLINE void fetch(int block) {
    block = min(block, (tile.k - 1) / kScaleBlock);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      next.a[i] = scales.inner_a.at(tile.lane_row(i), block);
      if (i < kPieces) next.b[i] = scales.inner_b.at(min(tile.column + i * kPiece, tile.columns - 1), block);
    }
  }

  const Scales& scales;
  const WarpTile& tile;
  Factors now = {}, next = {};
  Accumulator<float> partial[kPiece / 8];
};
