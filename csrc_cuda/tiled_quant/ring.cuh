// One team's ring of lines in shared memory, which its warps fill by cp.async.
//
// A stage has the tokens' line, then each warp's weights, then the tokens' scales. Zeros stand in past the
// end of K. Rows past the end of M or N are not copied, and their stale bytes make only sums that nobody
// stores.
#pragma once
#include "weights/lines.cuh"

struct RingOperands {
  const char *a, *b;
  i64 a_stride, b_stride;  // in bytes, from row to row, or in a packing from group to group
  int k;
  int prepared;  // so b may be read before the previous kernel has ended
};

// The addresses of what a warp multiplies.
struct RingStage {
  u32 tokens, weights, scales;
};

template <class Config>
class LineRing {
  using Weights = typename Config::Weights;
  static constexpr int kTokens = Config::kTokens, kGroups = Config::kGroups, kStages = Config::kStages;
  static constexpr int kTeams = Config::kTeams, kTeamWarps = Config::kTeamWarps,
                       kTeamThreads = kTeamWarps * kWarpSize;
  static constexpr int kTokenBytes = kDecodedLine * Weights::Decoder::To::kBytes,
                       kGroupBytes = kWarpRows * Weights::kRowBytes;
  static constexpr int kWeightsAt = kTokens * kTokenBytes,
                       kScalesAt = kWeightsAt + kTeamWarps * kGroups * kGroupBytes;
  static constexpr int kStageBytes = (kScalesAt + Config::kScaledTokens * 4 * kTokens + 127) / 128 * 128;

 public:
  INLINE LineRing(const RingOperands& operands, const Scale& token_scales, const WarpTile (&groups)[kGroups],
                  int end_line, int warp)
      : operands(operands),
        token_scales(token_scales),
        groups(groups),
        end_line(end_line),
        team(warp / kTeamWarps),
        base(dynamic_shared_address() + team * kStages * kStageBytes),
        own_weights(kWeightsAt + warp % kTeamWarps * kGroups * kGroupBytes),
        next_line(groups[0].first_line + (kStages - 1) * kTeams) {}

  // Starts on all stages but one, and waits for the previous kernel.
  INLINE void start() const {
    const auto for_each_stage = [&](auto copy) {
#pragma unroll 1
      for (int i = 0; i < kStages - 1; ++i) copy(base + i * kStageBytes, groups[0].first_line + i * kTeams);
    };
    if constexpr (kHasDependentLaunch) {
      if (!operands.prepared) wait_for_previous_kernel();
    }
    for_each_stage([&](u32 stage, int line) { copy_weights(stage, line); });
    if constexpr (kHasDependentLaunch) wait_for_previous_kernel();
    for_each_stage([&](u32 stage, int line) { copy_tokens(stage, line), cp_async_commit(); });
  }

  // Waits for the next line, and starts to fill the stage of the one before.
  INLINE RingStage next() {
    cp_async_wait<kStages - 2>();
    kTeamWarps == 1 ? __syncwarp() : sync_threads<kTeamThreads>(1 + team);
    const u32 stage = base + slot * kStageBytes,
              free = slot ? stage - kStageBytes : base + (kStages - 1) * kStageBytes;
    copy_weights(free, next_line), copy_tokens(free, next_line), cp_async_commit();
    slot = slot == kStages - 1 ? 0 : slot + 1, next_line += kTeams;
    return {stage, stage + own_weights, stage + kScalesAt};
  }

 private:
  // Some rows' part of a line, by kThreads threads.
  template <int kCount, int kRowBytes, int kThreads>
  INLINE void copy_rows(u32 to, const char* first, i64 stride, int rows, int line) const {
    constexpr int kVectors = kRowBytes / kVectorBytes, kAtOnce = kThreads / kVectors;
    const u32 row = threadIdx.x % kThreads / kVectors, vector = threadIdx.x % kVectors;
    const bool inside = line * kDecodedLine + vector * (kDecodedLine / kVectors) < operands.k;
    const char* const from =
        first + row * stride + (inside ? i64(line) * kRowBytes + vector * kVectorBytes : 0);
#pragma unroll
    for (int i = 0; i < kCount; i += kAtOnce) {
      if (int(row) + i < min(rows, kCount))
        cp_async_or_zeros<kVectorBytes>(to + swizzled<kRowBytes>(row + i, vector), from + i * stride, inside);
    }
  }

  INLINE void copy_tokens(u32 stage, int line) const {
    if (line >= end_line) return;
    const int first = groups[0].column, tokens = groups[0].columns - first;
    copy_rows<kTokens, kTokenBytes, kTeamThreads>(stage, operands.a + first * operands.a_stride,
                                                  operands.a_stride, tokens, line);
#pragma unroll
    for (int i = 0; Config::kScaledTokens && i < kTokens; i += kTeamThreads) {
      const int token = i + threadIdx.x % kTeamThreads;
      if (token < min(tokens, kTokens))
        cp_async_or_zeros<4>(stage + kScalesAt + 4 * token, token_scales.address(first + token, line), true);
    }
  }

  INLINE void copy_weights(u32 stage, int line) const {
    if (line >= end_line) return;
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      const u32 to = stage + own_weights + g * kGroupBytes, row = groups[g].row_offset + groups[g].row;
      const int rows = groups[g].rows - groups[g].row;
      if constexpr (Weights::kPacked) {
        const u32 own = lane_index() * kVectorBytes;
        const char* const from =
            operands.b + row / kWarpRows * operands.b_stride + i64(line) * kGroupBytes + own;
#pragma unroll
        for (int at = 0; at < kGroupBytes; at += kWarpSize * kVectorBytes) {
          if (rows > 0 && at + own < kGroupBytes) cp_async(to + at + own, from + at);
        }
      } else {
        copy_rows<kWarpRows, Weights::kRowBytes, kWarpSize>(to, operands.b + row * operands.b_stride,
                                                            operands.b_stride, rows, line);
      }
    }
  }

  const RingOperands& operands;
  const Scale& token_scales;
  const WarpTile (&groups)[kGroups];
  const int end_line, team;
  const u32 base, own_weights;
  int next_line, slot = 0;
};
