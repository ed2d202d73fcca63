// A layer of experts for a token or two, in two launches of the GEMV kernel's small blocks, with no sort.
//
// Config (kernels/moe/few_tokens.py) is that of gemv/gemv.cu, with kTopK.
#include "gemv/gemv.cu"
#include "gemv/quantizing_line.cuh"
#include "moe/routing.cuh"

template <class Epilogue>
struct ExpertArguments {
  GemvOperands operands;
  EarlyLoads early;
  Epilogue epilogue;
  Routing routing;
  i64 b_expert_stride, bias_expert_stride;  // in bytes

  INLINE GemvOperands operands_of(int expert) const {
    GemvOperands own = operands;
    own.b += expert * b_expert_stride;
    return own;
  }
  INLINE Epilogue epilogue_of(int expert) const {
    return epilogue.of_expert(expert).shifted(0, expert * bias_expert_stride, {});
  }
};

// Makes the activated values of each pair, which is the grid's y. Nothing can be read before the ids are
// known.
template <class Config>
struct ExpertsUp {
  using Arguments = ExpertArguments<typename Config::Epilogue>;

  static INLINE void run(const Arguments& arguments) {
    if constexpr (kHasDependentLaunch) wait_for_previous_kernel();
    const u32 pair = blockIdx.y, expert = arguments.routing.expert(pair);
    if (expert == arguments.routing.experts) return;
    Gemv<Config>::multiply(arguments.operands_of(expert), arguments.epilogue_of(expert), pair / Config::kTopK,
                           pair);
  }
};

// A block owns some outputs of one token, which is the grid's y. Each slot has kParts warps, and the slots'
// results are added in order.
template <class Config>
struct ExpertsDown {
  using Arguments = ExpertArguments<typename Config::Epilogue>;
  using Sums = typename Config::Sums;
  static constexpr int kTopK = Config::kTopK, kParts = Config::kParts, kRows = Config::kRows;
  static_assert(Config::kWarps == kTopK * kParts, "see above");

  // It starts only once ExpertsUp has waited, so the ids and the weights can be read before its own wait.
  static INLINE void run(const Arguments& arguments) {
    __shared__ float of_warps[kTopK][kParts][kRows], terms[kTopK][kRows];
    const int slot = warp_index() / kParts, own = threadIdx.x % (kParts * kWarpSize),
              pair = blockIdx.y * kTopK + slot;
    const int expert = arguments.routing.expert(pair), first_row = blockIdx.x * kRows, row = first_row + own;
    const bool is_expert = expert < arguments.routing.experts,
               finishes = own < kRows && row < arguments.operands.n;
    const GemvOperands operands = arguments.operands_of(expert);
    const auto epilogue = arguments.epilogue_of(expert);
    const float weight = arguments.routing.weight(pair);
    if constexpr (kHasDependentLaunch) {
      if (is_expert && finishes) arguments.early.template fetch<Sums>(operands, epilogue, row);
      wait_for_previous_kernel();
    }

    typename Config::Epilogue::Fetched fetched;
    if (is_expert && finishes) fetched = epilogue.fetch(pair, row);
    if (is_expert) Sums::add_up(operands, epilogue, pair, first_row, of_warps[slot][own / kWarpSize]);
    __syncthreads();
    if (finishes) {
      float sum = 0;
#pragma unroll
      for (int part = 0; part < kParts && is_expert; ++part) sum += of_warps[slot][part][own];
      terms[slot][own] = is_expert ? weight * epilogue.biased(sum, fetched) : 0;
    }
    __syncthreads();
    if (slot > 0 || !finishes) return;
    float total[1] = {};
#pragma unroll
    for (int i = 0; i < kTopK; ++i) total[0] += terms[i][own];
    arguments.epilogue.unscaled().finish(blockIdx.y, row, total, {});
  }
};
