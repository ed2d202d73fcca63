// Up to 16 tokens by plain rows of 8-bit or 16-bit weights, on the tensor cores. The tokens are mma's 16-row
// operand, and the weights its 8-column one, which takes a loaded vector as it is. The activations come
// through L1, where the blocks of an SM share them.
#pragma once
#include "formats/decoder.cuh"
#include "gemv/operands.cuh"
#include "ptx/mma.cuh"

// In a round, each warp takes kLoads pieces of each row. A piece is 128 bytes: two vectors for each lane of a
// quad.
template <class Config>
struct TokenSums {
  using B = typename Config::B;
  using Fragment = VectorFragment<Config::kTokens>;
  static constexpr int kRows = Config::kRows, kLoads = Config::kLoads, kLineRows = 1;
  static constexpr int kEighths = kRows / 8, kTokenEighths = Config::kTokens / 8, kPieceVectors = 8;
  static constexpr bool kPromotes = B::kGroup > 0;
  static_assert(!kPromotes || (!B::kAppliesScales && B::kGroup == kPieceVectors * B::kPerVector),
                "a piece is one block");

  template <class Epilogue>
  static INLINE void prefetch(const Epilogue&) {}

  struct Piece {
    uint4 weights[2][kEighths], x[2 * B::kRuns][kTokenEighths];
    GroupScales scales[kEighths][2];
  };

  static INLINE void add(Accumulator<float> (&sums)[kEighths], const Piece& piece) {
    Accumulator<float> partial[kEighths] = {}, spare[kEighths] = {};
#pragma unroll
    for (int i = 0; i < 2 * B::kRuns * kEighths; ++i) {
      const int run = i / kEighths, r = i % kEighths;
      const uint4 decoded = B::decode(piece.weights[run / B::kRuns][r]).of[run % B::kRuns];
      Fragment::from(piece.x[run]).template multiply<typename B::To>(partial[r], spare[r], decoded);
    }
#pragma unroll
    for (int r = 0; r < kEighths; ++r) {
      Fragment::collect(partial[r], spare[r]);
#pragma unroll
      for (int e = 0; e < 2 * kTokenEighths; ++e)
        sums[r].value[e] += partial[r].value[e] * B::factor(piece.scales[r][e % 2].scale);
    }
  }

  template <class Epilogue>
  static INLINE void add_up(const GemvOperands& operands, const Epilogue& epilogue, int /*token*/,
                            int first_row, float* of_warp) {
    const int vectors = u32(operands.k) / B::kPerVector, quad = quad_index(), place = lane_index() % 4;
    const auto row = [&](int r) { return operands.weight_row(epilogue, first_row + r); };
    const uint4 *rows[kEighths], *tokens[kTokenEighths];
#pragma unroll
    for (int r = 0; r < kEighths; ++r)
      rows[r] = reinterpret_cast<const uint4*>(operands.line(row(8 * r + quad)));
#pragma unroll
    for (int t = 0; t < kTokenEighths; ++t)
      tokens[t] = reinterpret_cast<const uint4*>(operands.token(8 * t + quad));
    Accumulator<float> sums[kEighths] = {};
#pragma unroll 1
    for (int at = warp_index() * kLoads * kPieceVectors; at < vectors;
         at += Config::kParts * kLoads * kPieceVectors) {
      Piece pieces[kLoads] = {};
#pragma unroll
      for (int i = 0; i < 2 * kLoads * kEighths; ++i) {
        const int load = i % (2 * kLoads), r = i / (2 * kLoads), own = at + 4 * load + place;
        if (own < vectors) pieces[load / 2].weights[load % 2][r] = load_once(rows[r] + own);
        if constexpr (kPromotes) {
          const int first = at + load / 2 * kPieceVectors;
          if (first < vectors)
            pieces[load / 2].scales[r][load % 2] = B::load_scales(
                epilogue.scales.inner_b, row(8 * r + 2 * place + load % 2), first_group<B>(first));
        }
      }
#pragma unroll
      for (int i = 0; i < 2 * kLoads * B::kRuns * kTokenEighths; ++i) {
        const int run = i / kTokenEighths, t = i % kTokenEighths, own = at + 4 * (run / B::kRuns) + place;
        if (own < vectors && 8 * t + quad < operands.m)
          pieces[run / (2 * B::kRuns)].x[run % (2 * B::kRuns)][t] =
              load_global(tokens[t] + own * B::kRuns + run % B::kRuns);
      }
#pragma unroll
      for (const Piece& piece : pieces) add(sums, piece);
    }
#pragma unroll
    for (int i = 0; i < kEighths * 2 * kTokenEighths; ++i) {
      const int r = i / (2 * kTokenEighths), e = i % (2 * kTokenEighths);
      of_warp[(quad + e / 2 * 8) * kRows + 8 * r + 2 * place + e % 2] = sums[r].value[e];
    }
  }
};
