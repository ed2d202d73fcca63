// The Hopper kernel's Math policies (hopper/math.cuh) for FP8 by FP8, and for int8 by int8 with block scales.
#pragma once
#include "hopper/math.cuh"

// FP8 tensor cores keep about 14 bits of a sum, so each line's are promoted to fp32 accumulators: with
// Config::kBlockScales, times the scales of that block of K. Meanwhile the other warpgroup has the tensor
// cores. The columns go in pieces of at most 128, and those of a piece must share their scale.
template <class Config>
struct PromotingMath {
  using Shared = SharedMath<Config>;
  using Rows = typename Shared::Rows;
  using Columns = typename Shared::Columns;
  using Accumulators = Accumulator<float>[Config::kColumns / 8];
  static constexpr bool kHasShortcut = false, kBlocked = Config::kBlockScales;
  static constexpr int kRowWarps = 4, kSides = kColumnSides<Config>;
  static constexpr int kPieces = Config::kColumns > 128 || (kBlocked && kSides == 2) ? 2 : 1,
                       kPiece = Config::kColumns / kPieces;

  INLINE PromotingMath(const ScaledEpilogue& epilogue, const WarpTile& tile)
      : of_rows{{epilogue.scales.inner_a, tile, tile.lane_row(0)},
                {epilogue.scales.inner_a, tile, tile.lane_row(1)}},
        of_pieces(epilogue.scales.inner_b, tile,
                  tile.column_at<Config::kColumns, kSides>(quad_index() % kPieces * kPiece)) {
    memset(partial, 0, sizeof partial);
  }

  // A line's last piece is still being multiplied while the next line is waited for.
  template <class Done>
  INLINE void multiply(Accumulators& acc, u32 rows, u32 columns, int line, Done done) {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      add_piece(acc, (piece + kPieces - 1) % kPieces);
      Shared::issue(partial, rows, columns + piece * kPiece * kLineBytes, false);
      if (piece == 0) done(), take_factors(line);
    }
  }

  INLINE void finish(Accumulators& acc) { add_piece(acc, kPieces - 1); }

 private:
  using Scales = Either<kBlocked, BlockScaled<Stored<E4m3>>, Stored<E4m3>>;
  using Queue = ScaleQueue<Scales, Scale>;

  INLINE void add_piece(Accumulators& acc, int piece) {
    const auto factor = [&](int row) { return kBlocked ? factors[piece][row] : 1.f; };
    promote(acc, piece * kPiece / 8, partial, factor(0), factor(1));
  }

  INLINE void take_factors(int line) {
    const auto factor = [](const typename Queue::Line& scales) {
      return Scales::factor(scales.slots[0].scale);
    };
    of_rows[0].advance(line), of_rows[1].advance(line), of_pieces.advance(line);
    const float rows[] = {factor(of_rows[0].of_line(line)), factor(of_rows[1].of_line(line))};
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const float columns = factor(of_pieces.of_line(line, piece));
      factors[piece][0] = rows[0] * columns, factors[piece][1] = rows[1] * columns;
    }
  }

  Queue of_rows[2], of_pieces;  // quad q has the scales of piece q % kPieces
  float factors[kPieces][2] = {};
  Accumulator<typename Config::Format::Sum> partial[kPiece / 8];
};

// The same with block scales, where a few tokens are the columns. Each of those has a scale of its own.
template <class Config>
struct SwappedPromotingMath : SharedMath<Config> {
  using Shared = SharedMath<Config>;
  using Accumulators = Accumulator<float>[Config::kColumns / 8];
  static constexpr int kFragments = Config::kColumns / 8;

  INLINE SwappedPromotingMath(const ScaledEpilogue& epilogue, const WarpTile& tile)
      : Shared(epilogue, tile),
        of_rows([&](int half) { return Queue(epilogue.scales.inner_b, tile, tile.lane_row(half)); }),
        of_tokens([&](int j) {
          return Queue(epilogue.scales.inner_a, tile,
                       tile.column_at<Config::kColumns, 1>(8 * j + quad_index()));
        }) {
    memset(partial, 0, sizeof partial);
  }

  template <class Done>
  INLINE void multiply(Accumulators& acc, u32 rows, u32 columns, int line, Done done) {
    finish(acc);
    Shared::issue(partial, rows, columns, false);
    done();
    const auto factor = [&](const Queue& queue, int quad) {
      return Scales::factor(queue.of_line(line, quad).slots[0].scale);
    };
#pragma unroll
    for (int half = 0; half < 2; ++half)
      of_rows[half].advance(line), row_factors[half] = factor(of_rows[half], quad_index());
#pragma unroll
    for (int j = 0; j < kFragments; ++j) {
      of_tokens[j].advance(line);
      for (int i = 0; i < 2; ++i)
        token_factors[j][i] = factor(of_tokens[j], Accumulator<float>::column(lane_index(), i));
    }
  }

  INLINE void finish(Accumulators& acc) {
    wgmma_wait<0>();
    pin(partial);
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i)
      acc[i / 4].value[i % 4] +=
          partial[i / 4].value[i % 4] * (row_factors[i / 2 % 2] * token_factors[i / 4][i % 2]);
  }

 private:
  using Scales = BlockScaled<Stored<E4m3>>;
  using Queue = ScaleQueue<Scales, Scale>;

  Several<Queue, 2> of_rows;
  Several<Queue, kFragments> of_tokens;  // quad q has those of each fragment's token q
  float row_factors[2] = {}, token_factors[kFragments][2] = {};
  typename Shared::Accumulators partial;
};
