// How a wave of the tiled kernel finishes its kTokenTiles by kRowTiles accumulators.
#pragma once
#include "epilogue/runs.h"
#include "isa/memory.h"
#include "operands/product.h"
#include "operands/rows.h"
#include "schedule/tokens.h"

// Where a wave's part starts within the workgroup's tile.
struct Corner {
  int token, row;
};

// For results that epilogue/runs.h takes. The scales and the bias, of any type and strides, are read once for
// the workgroup, and reach the lanes through LDS.
template <int kTokens, int kRows, int kThreads, class Out>
struct RunFinisher {
  static constexpr int kRun = Matrices::kSums;

  alignas(RowScales) float row_scales[kRows], biases[kRows], token_scales[kTokens];

  template <int kTokenTiles, int kRowTiles>
  INLINE void finish(const Sums (&tiles)[kTokenTiles][kRowTiles], const auto& result, TokenRange tokens,
                     const auto& rows, Corner corner, Sum* /*partials*/) {
    static_assert(max(kTokens, kRows) <= kThreads);
    constexpr int kColumnTiles = kRowTiles / kSumsPerResult;
    if (const int i = threadIdx.x; i < kRows) {
      const RowTerms terms = result.template row_terms<Sum>(tokens.member, 0, rows.row(i));
      row_scales[i] = terms.scale, biases[i] = terms.bias;
    }
    if (const int i = threadIdx.x; i < kTokens)
      token_scales[i] = result.token_scale(tokens.member, min(tokens.first + i, tokens.end - 1));
    __syncthreads();

    const int first_row = corner.row + Matrices::first_row_of_sums(), first_column = rows.column(first_row);
    const int columns = result.n;
    const Matrix out = result.out;
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
      const int token = corner.token + t * kTileSize + Matrices::token();
      if (tokens.first + token >= tokens.end) break;
#pragma unroll
      for (int c = 0; c < kColumnTiles; ++c) {
        if (first_column + c * kTileSize >= columns) break;
        RunTerms<kRun> terms;
        Sums sums[kSumsPerResult];
#pragma unroll
        for (int s = 0; s < kSumsPerResult; ++s) {
          const int r = s * kColumnTiles + c;
          terms.scales[s] = *reinterpret_cast<const RowScales*>(row_scales + first_row + r * kTileSize);
          terms.biases[s] = *reinterpret_cast<const RowScales*>(biases + first_row + r * kTileSize);
          sums[s] = tiles[t][r];
        }
        finish_run<Out>(result, out, tokens.member, tokens.first + token, first_column + c * kTileSize, sums,
                        token_scales[token], terms);
      }
    }
  }
};

// For any other result, element by element; or for one split's `partials`, [m, rows of b]. So that there is
// one copy of the epilogue's code, the tiles of tokens take turns, and a lane indexes its sums in LDS.
template <int kRowTiles, int kThreads>
struct ElementFinisher {
  Sum own[kRowTiles][Matrices::kSums][kThreads];

  template <int kTokenTiles>
  INLINE void finish(Sums (&tiles)[kTokenTiles][kRowTiles], const auto& result, TokenRange tokens,
                     const auto& rows, Corner corner, Sum* partials) {
    constexpr int kColumnTiles = kRowTiles / kSumsPerResult, kRun = Matrices::kSums;
#pragma nounroll
    for (int t = 0; t < kTokenTiles; ++t) {
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
#pragma unroll
        for (int e = 0; e < kRun; ++e) own[r][e][threadIdx.x] = tiles[0][r][e];
#pragma unroll
        for (int next = 1; next < kTokenTiles; ++next) tiles[next - 1][r] = tiles[next][r];
      }
      const int token = tokens.first + corner.token + t * kTileSize + Matrices::token();
#pragma nounroll
      for (u32 i = 0; i < kColumnTiles * kRun; ++i) {
        const int column =
            rows.column(corner.row + Matrices::first_row_of_sums()) + i / kRun * kTileSize + i % kRun;
        if (token >= tokens.end || column >= result.n) continue;
        Sum sums[kSumsPerResult];
#pragma unroll
        for (int s = 0; s < kSumsPerResult; ++s) {
          sums[s] = own[s * kColumnTiles + i / kRun][i % kRun][threadIdx.x];
          if (partials)
            partials[i64(token) * result.n * kSumsPerResult + row_of(column, s, result.n)] = sums[s];
        }
        if (!partials) afresh(result, i).finish(tokens.member, token, column, sums);
      }
    }
  }
};
