// The Hopper kernel's Math policies (hopper/math.cuh) for FP8 by FP8, and for int8 by int8 with block scales.
#pragma once
#include "hopper/math.cuh"

// FP8 tensor cores keep about 14 bits of a sum, so each line's are promoted to fp32 accumulators: with
// Config::kBlockScales, times the scales of that block of K. Meanwhile another warpgroup has the tensor
// cores. The columns go in Config::kPieces of at most 128, and in equal spans that share a scale.
template <class Config>
struct PromotingMath {
  using Shared = SharedMath<Config>;
  using Rows = typename Shared::Rows;
  using Columns = typename Shared::Columns;
  using Accumulators = Accumulator<float>[Config::kColumns / 8];
  static constexpr bool kHasShortcut = false, kBlocked = Config::kBlockScales;
  static constexpr int kRowWarps = 4, kPieces = Config::kPieces, kPiece = Config::kColumns / kPieces;

  INLINE PromotingMath(const ScaledEpilogue&, const WarpTile&) { memset(partial, 0, sizeof partial); }

  // A line's last piece is still being multiplied while the next line is waited for, and its scales are
  // loaded. Any later, those would hold up the instructions that follow.
  template <class Done>
  INLINE void multiply(Accumulators& acc, const LinePart& at, int /*line*/, Done done) {
    const Scales scales = kBlocked ? scales_of(at) : Scales{};
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      add_piece(acc, (piece + kPieces - 1) % kPieces);
      if (kBlocked && piece == 0) take_factors(scales);
      Shared::issue(partial, at.rows, at.columns + piece * kPiece * kLineBytes, false);
      if (piece == 0) done();
    }
  }

  INLINE void finish(Accumulators& acc) { add_piece(acc, kPieces - 1); }

 private:
  static constexpr int kSpans = kBlocked ? Config::kColumnScales : 1;

  INLINE void add_piece(Accumulators& acc, int piece) {
    constexpr int kSpanFragments = Config::kColumns / 8 / kSpans;
    promote(acc, piece * kPiece / 8, partial, [&](int fragment, int half) {
      return kBlocked ? factors[fragment / kSpanFragments][half] : 1.f;
    });
  }

  struct Scales {
    float rows[2];
    float2 columns[(kSpans + 1) / 2];
  };

  static INLINE Scales scales_of(const LinePart& at) {
    Scales scales = {{at.row_scale(0), at.row_scale(1)}};
#pragma unroll
    for (int first = 0; first < kSpans; first += 2) scales.columns[first / 2] = at.two_column_scales(first);
    return scales;
  }

  INLINE void take_factors(const Scales& scales) {
#pragma unroll
    for (int i = 0; i < 2 * kSpans; ++i) {
      const float2 columns = scales.columns[i / 4];
      factors[i / 2][i % 2] = scales.rows[i % 2] * (i / 2 % 2 ? columns.y : columns.x);
    }
  }

  float factors[kSpans][2] = {};
  Accumulator<typename Config::Format::Sum> partial[kPiece / 8];
};

// The same with block scales, where a few tokens are the columns. Each of those has a scale of its own.
template <class Config>
struct SwappedPromotingMath : SharedMath<Config> {
  using Shared = SharedMath<Config>;
  using Accumulators = Accumulator<float>[Config::kColumns / 8];
  static constexpr int kFragments = Config::kColumns / 8;

  INLINE SwappedPromotingMath(const ScaledEpilogue& epilogue, const WarpTile& tile) : Shared(epilogue, tile) {
    memset(partial, 0, sizeof partial);
  }

  template <class Done>
  INLINE void multiply(Accumulators& acc, const LinePart& at, int /*line*/, Done done) {
    finish(acc);
    Shared::issue(partial, at.rows, at.columns, false);
    of_rows[0] = at.row_scale(0), of_rows[1] = at.row_scale(1);
#pragma unroll
    for (int j = 0; j < kFragments; ++j)
      of_tokens[j] = at.two_column_scales(8 * j + Accumulator<float>::column(lane_index(), 0));
    done();
  }

  INLINE void finish(Accumulators& acc) {
    wgmma_wait<0>();
    pin(partial);
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i) {
      const float token = i % 2 ? of_tokens[i / 4].y : of_tokens[i / 4].x;
      acc[i / 4].value[i % 4] += partial[i / 4].value[i % 4] * (of_rows[i / 2 % 2] * token);
    }
  }

 private:
  float of_rows[2] = {};
  float2 of_tokens[kFragments] = {};
  typename Shared::Accumulators partial;
};
