// How a warpgroup of the Hopper kernel multiplies one line of K, with both operands in shared memory.
//
// A policy lives for one tile. `multiply` takes a `LinePart`, and calls `done` once the line before has been
// read. `finish` follows the last wait. The accumulators start at zero. With kHasShortcut, `Shortcut` is a
// quicker policy for weights whose scales are all usual, and `load_usual_flag` reads on the device whether
// they are.
#pragma once
#include "epilogue/gated.cuh"
#include "formats/plain.cuh"
#include "hopper/operand.cuh"

// Where a warp finds its team's part of a line in shared memory.
struct LinePart {
  u32 rows;  // that kRowWarps warps share
  u32 columns;
  u32 row_scales, column_scales;  // hopper/block_scales.cuh; the first is that of the lane's upper row

  INLINE float row_scale(int half, u32 zero = 0) const {
    return load_shared_float(row_scales + 4 * 8 * half + zero);
  }
  INLINE float2 two_column_scales(int first) const { return load_shared_floats(column_scales + 4 * first); }
};

template <class Sum, int kFragments>
INLINE void pin(Accumulator<Sum> (&acc)[kFragments]) {
#pragma unroll
  for (int i = 0; i < 4 * kFragments; ++i) pin(acc[i / 4].value[i % 4]);
}

// Promotion: adds finished partial sums to the accumulators from `first` on. `factor(fragment, half)` is for
// the lane's upper or lower row in one of those.
template <class Sum, int kFragments, int kAll, class Factor>
INLINE void promote(Accumulator<float> (&acc)[kAll], int first, Accumulator<Sum> (&partial)[kFragments],
                    Factor factor) {
  wgmma_wait<0>();
  pin(partial);
#pragma unroll
  for (int i = 0; i < 4 * kFragments; ++i)
    acc[first + i / 4].value[i % 4] += partial[i / 4].value[i % 4] * factor(first + i / 4, i / 2 % 2);
}

// wgmma on operands in `Config::Format`. With Config::kTransposedB, b is column-major.
template <class Config>
struct SharedMath {
  using Format = typename Config::Format;
  static constexpr int kColumns = Config::kColumns;
  static constexpr bool kTransposedRows = Config::kTransposedB && Config::kSwapped;
  static constexpr bool kTransposedColumns = Config::kTransposedB && !Config::kSwapped;
  using Rows = HopperOperand<Config, true, Format::kBytes, kLineBytes, kTransposedRows>;
  using Columns = HopperOperand<Config, false, Format::kBytes, kLineBytes, kTransposedColumns>;
  using Accumulators = Accumulator<typename Format::Sum>[kColumns / 8];
  static constexpr bool kHasShortcut = false;
  static constexpr int kRowWarps = 4;

  template <class Epilogue>
  INLINE SharedMath(const Epilogue&, const WarpTile&) {}

  template <class Done>
  INLINE void multiply(Accumulators& acc, const LinePart& at, int line, Done done) {
    issue(acc, at.rows, at.columns, line > 0);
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
