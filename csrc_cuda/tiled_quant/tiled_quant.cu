// out = a @ b.T + bias for quantised weights and any M, on mma.sync (sm_80 and later).
//
// The weights are mma's 16-row operand, which a warp decodes straight into registers (weights/lines.cuh), and
// the tokens its 8-column one. A warp has a few groups of 16 rows and all of the tile's tokens, so each
// weight is decoded once in a CTA, and each fragment of the activations serves several instructions.
//
// The warps of a team lie side by side along N, and share a ring of lines (tiled_quant/ring.cuh). The teams
// of a CTA take every so many lines of K, and never wait for each other until their sums meet in an output
// tile. The grid is tiles by splits of K. Each split writes a result of its own, for tiled/sum_splits.cu.
//
// Config (backends/cuda/kernels/tiled_quant/config.py) has:
//   kTokens, kGroups      of a warp
//   kTeamWarps, kTeams    see above
//   kStages               of each ring
//   Weights               reads the lines of b
//   kBlockScales          whether an operand has an fp32 scale for each line, and kScaledTokens whether a has
//   kWidens               whether FP8 operands are widened to fp16, for exact sums or on Ampere
//   Scheduler, Epilogue   as in tiled/tiled.cu, but the scheduler's rows are those of b
#include "epilogue/output_tile.cuh"
#include "schedule/grouped.cuh"
#include "tiled_quant/math.cuh"
#include "tiled_quant/ring.cuh"

template <class Config>
struct TiledQuant {
  using Scheduler = typename Config::Scheduler;
  using Epilogue = typename Config::Epilogue;
  using Ring = LineRing<Config>;
  static constexpr int kTokens = Config::kTokens, kGroups = Config::kGroups, kTeams = Config::kTeams;
  static constexpr int kTeamWarps = Config::kTeamWarps, kThreads = kTeams * kTeamWarps * kWarpSize;
  static constexpr int kRows = kTeamWarps * kGroups * kWarpRows, kSideRows = kRows / Epilogue::kSides;

  struct Arguments {
    RingOperands operands;
    Epilogue epilogue;
    i64 b_expert_stride, bias_expert_stride, split_stride;  // in bytes
    typename Scheduler::Arguments tiles;
    int split_lines;
    int skips_usual;  // an earlier kernel has written the result, which is right if the shortcut holds
  };

  template <class Weights>
  static INLINE void compute(const Arguments& arguments, const Epilogue& epilogue, const WorkTile& tile) {
    using Math = LineMath<Config, Weights>;
    using Output = OutputTile<typename Math::Sum, kTeams, kTokens, kRows, true>;
    const int warp = warp_index(), team = warp / kTeamWarps,
              own_row = warp % kTeamWarps * kGroups * kWarpRows;
    const int first_row = tile.row * kSideRows, first_token = tile.columns.begin + tile.column * kTokens;
    const int k = arguments.operands.k, first_line = blockIdx.y * arguments.split_lines + team;
    const int end_line =
        min((blockIdx.y + 1) * arguments.split_lines, u32(k + kDecodedLine - 1) / kDecodedLine);
    WarpTile groups[kGroups];
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      const u32 row = own_row + g * kWarpRows;
      groups[g] = {int(first_row + row % kSideRows),
                   first_token,
                   tile.rows.end,
                   tile.columns.end,
                   k,
                   first_line,
                   kTeams,
                   int(row / kSideRows) * epilogue.side_rows()};
    }

    RingOperands operands = arguments.operands;
    if (Scheduler::kGrouped) operands.b += tile.member * arguments.b_expert_stride;
    Ring ring(operands, epilogue.scales, groups, end_line, warp);
    ring.start();
    Math math(epilogue.scales.inner_b, groups);
#pragma unroll 1
    for (int line = 0; first_line + line * kTeams < end_line; ++line) math.multiply(ring.next(), line);
    cp_async_wait<0>();
    __syncthreads();
    if (kTeams > 1) __syncthreads();  // racecheck misses the first where a team was still at its own barrier

    const Output output{dynamic_shared_address()};
#pragma unroll
    for (int i = 0; i < kGroups * kTokens / 4; ++i) {
      const int g = i / (kTokens / 4), j = i / 2 % (kTokens / 8), half = i % 2;
      output.write(team, own_row + g * kWarpRows + 8 * half, 8 * j, math.result(g, j), half);
    }
    __syncthreads();
#pragma unroll 1
    for (int result = threadIdx.x; result < Output::kRuns / Epilogue::kSums; result += kThreads) {
      const auto run = [&](int i) { return Output::template run_for<Epilogue>(result, i); };
      const int m = first_token + Output::run_row(run(0)), n = first_row + Output::run_column(run(0));
      if (m >= tile.columns.end || n >= tile.rows.end) continue;
      Run<typename Math::Sum> totals[Epilogue::kSums] = {};
#pragma unroll
      for (int i = 0; i < Epilogue::kSums; ++i) output.add_to(totals[i], run(i), load_shared);
      epilogue.store(m, n, totals, tile.rows.end - n);
    }
  }

  static INLINE void run(const Arguments& arguments) {
    using Weights = typename Config::Weights;
    WorkTile tile;
    if (!own_tile<Scheduler>(arguments.tiles, arguments.epilogue.unscaled().out, tile)) return;
    const int expert = Scheduler::kGrouped * tile.member;
    const Epilogue epilogue = arguments.epilogue.of_expert(expert).shifted(
        blockIdx.y * arguments.split_stride, expert * arguments.bias_expert_stride, {});
    if constexpr (Weights::kHasShortcut) {  // a packed weight is a prepared one, which may be read at once
      if (uniform(Weights::load_usual_flag(epilogue.scales.inner_b))) {
        if (!arguments.skips_usual) return compute<typename Weights::Shortcut>(arguments, epilogue, tile);
        if constexpr (kHasDependentLaunch) wait_for_previous_kernel();
        return;
      }
    }
    compute<Weights>(arguments, epilogue, tile);
  }
};
