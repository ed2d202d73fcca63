// One team's ring of lines in shared memory, which its warps fill by cp.async.
//
// A stage has the tokens' line, then each warp's weights, and then any fp32 block scales: of the tokens, and
// of each warp's rows. Rows past the end of M or N make only sums that nobody stores.
#pragma once
#include "tiled_quant/streams.cuh"

struct RingOperands {
  const char *a, *b;
  i64 a_stride, b_stride;  // in bytes, from row to row, or in a packing from group to group
  int k;
  int prepared;  // so b may be read before the previous kernel has ended
};

// The addresses of what a warp multiplies.
struct RingStage {
  u32 tokens, weights, token_scales, row_scales;
};

template <class Config>
class LineRing {
  using Weights = typename Config::Weights;
  static constexpr int kTokens = Config::kTokens, kGroups = Config::kGroups, kStages = Config::kStages;
  static constexpr int kTeams = Config::kTeams, kTeamWarps = Config::kTeamWarps,
                       kTeamThreads = kTeamWarps * kWarpSize;
  static constexpr int kTokenBytes = kDecodedLine * Weights::Decoder::To::kBytes,
                       kGroupBytes = kWarpRows * Weights::kRowBytes;
  static constexpr int kTokenScales = Config::kScaledTokens * kTokens,
                       kRowScales = Config::kBlockScales * kGroups * kWarpRows;  // of a warp
  static constexpr int kWeightsAt = kTokens * kTokenBytes,
                       kTokenScalesAt = kWeightsAt + kTeamWarps * kGroups * kGroupBytes,
                       kRowScalesAt = kTokenScalesAt + 4 * kTokenScales;
  static constexpr int kStageBytes = (kRowScalesAt + 4 * kTeamWarps * kRowScales + 127) / 128 * 128;

  using WeightStream = Either<Weights::kPacked, PieceStream<kGroupBytes, kTeams>,
                              RowStream<kWarpRows, Weights::kRowBytes, kWarpSize, kTeams>>;

 public:
  INLINE LineRing(const RingOperands& operands, const Scales& scales, const WarpTile (&groups)[kGroups],
                  int end_line, int warp)
      : prepared(operands.prepared),
        end_line(end_line),
        team(warp / kTeamWarps),
        base(dynamic_shared_address() + team * kStages * kStageBytes),
        own_weights(kWeightsAt + warp % kTeamWarps * kGroups * kGroupBytes),
        own_scales(kRowScalesAt + warp % kTeamWarps * 4 * kRowScales),
        next_line(groups[0].first_line),
        tokens(operands.a, operands.a_stride, 0, groups[0].column, groups[0].columns, groups[0]),
        weights([&](int g) {
          const WarpTile& own = groups[g];
          return WeightStream(operands.b, operands.b_stride, own.row_offset, own.row, own.rows, own);
        }),
        token_scales(scales.inner_a, min(groups[0].column + rank(), groups[0].columns - 1), next_line),
        row_scales(scales.inner_b,
                   lane_index() < kWarpRows ? own_row(groups[0]) : own_row(groups[kGroups - 1]), next_line) {}

  // Starts on all stages but one, and waits for the previous kernel.
  INLINE void start() {
    const auto for_each_stage = [&](auto copy) {
#pragma unroll 1
      for (int i = 0; i < kStages - 1; ++i) copy(base + i * kStageBytes, next_line + i * kTeams);
    };
    if constexpr (kHasDependentLaunch) {
      if (!prepared) wait_for_previous_kernel();
    }
    for_each_stage([&](u32 stage, int line) { copy_weights(stage, line); });
    if constexpr (kHasDependentLaunch) wait_for_previous_kernel();
    for_each_stage([&](u32 stage, int line) { copy_tokens(stage, line), cp_async_commit(); });
    next_line += (kStages - 1) * kTeams, stage = base + (kStages - 1) * kStageBytes;
  }

  // Waits for the next line, and starts to fill the stage of the one before.
  INLINE RingStage next() {
    cp_async_wait<kStages - 2>();
    kTeamWarps == 1 ? __syncwarp() : sync_threads<kTeamThreads>(1 + team);
    copy_weights(stage, next_line), copy_tokens(stage, next_line), cp_async_commit();
    stage = stage == base + (kStages - 1) * kStageBytes ? base : stage + kStageBytes, next_line += kTeams;
    return {stage, stage + own_weights, stage + kTokenScalesAt, stage + own_scales};
  }

 private:
  static_assert(kTokenScales <= kTeamThreads && kRowScales <= kWarpSize, "a thread copies one of each");

  static INLINE int rank() { return threadIdx.x % kTeamThreads; }
  static INLINE int own_row(const WarpTile& group) {
    return group.row_offset + min(group.row + lane_index() % kWarpRows, group.rows - 1);
  }

  INLINE void copy_tokens(u32 to, int line) {
    if (line >= end_line) return;
    tokens.copy(to, line);
    if (rank() < kTokenScales) token_scales.copy(to + kTokenScalesAt + 4 * rank());
  }

  INLINE void copy_weights(u32 to, int line) {
    if (line >= end_line) return;
#pragma unroll
    for (int g = 0; g < kGroups; ++g) weights[g].copy(to + own_weights + g * kGroupBytes, line);
    if (lane_index() < kRowScales) row_scales.copy(to + own_scales + 4 * lane_index());
  }

  const int prepared, end_line, team;
  const u32 base, own_weights, own_scales;
  int next_line;
  u32 stage;  // the one that is being multiplied
  RowStream<kTokens, kTokenBytes, kTeamThreads, kTeams> tokens;
  Several<WeightStream, kGroups> weights;
  ScaleStream<kTeams> token_scales, row_scales;
};
