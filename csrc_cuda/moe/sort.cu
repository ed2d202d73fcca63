// Sorts the pairs of a layer of experts by expert, and stably. It moves only indices.
//
// Block e finds the pairs of expert e; the last block takes those with no expert. Each reads all the ids
// twice: to count the pairs that come before its own, and to number those. So no block waits for another.
//
// Config (kernels/moe/grouped.py): kThreads in a block.
#include "moe/routing.cuh"
#include "ptx/sync.cuh"

template <class Config>
struct SortPairs {
  static constexpr int kWarps = Config::kThreads / kWarpSize, kInFlight = 8;

  struct Arguments {
    Routing routing;
    int* ends;    // of each expert's rows
    int* tokens;  // of each row, or -1 where it has no expert
    int* rows;    // of each pair, likewise
    u32 pairs;
    u32 room;  // the rows, which may be more than the pairs
    u32 top_k;
  };

  static INLINE void run(const Arguments& arguments) {
    if constexpr (kHasDependentLaunch) wait_for_previous_kernel();
    const u32 own = blockIdx.x, warp = threadIdx.x / kWarpSize, lane = lane_index();
    const u32 each = (arguments.pairs + Config::kThreads - 1) / Config::kThreads * kWarpSize;
    const u32 begin = warp * each, end = min(begin + each, arguments.pairs);
    const auto for_each_pair = [&](auto visit) {
#pragma unroll 1
      for (u32 first = begin + lane; first - lane < end; first += kInFlight * kWarpSize) {
        u32 experts[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i)
          experts[i] = first + i * kWarpSize < end ? arguments.routing.expert(first + i * kWarpSize) : ~0u;
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) visit(first + i * kWarpSize, experts[i]);
      }
    };

    for (u32 row = arguments.pairs + own * Config::kThreads + threadIdx.x; row < arguments.room;
         row += gridDim.x * Config::kThreads)
      arguments.tokens[row] = -1;

    __shared__ uint2 counts[kWarps];
    u32 earlier = 0, equal = 0;
    for_each_pair([&](u32, u32 expert) { earlier += expert < own, equal += expert == own; });
    earlier = __reduce_add_sync(~0u, earlier), equal = __reduce_add_sync(~0u, equal);
    if (lane == 0) counts[warp] = {earlier, equal};
    __syncthreads();
    const uint2 other = lane < kWarps ? counts[lane] : uint2{};
    const bool is_expert = own < arguments.routing.experts;
    const u32 last = __reduce_add_sync(~0u, other.x + other.y);
    if (is_expert && threadIdx.x == 0) arguments.ends[own] = last;

    u32 next = __reduce_add_sync(~0u, other.x + (lane < warp ? other.y : 0));
    if (equal == 0) return;
    for_each_pair([&](u32 pair, u32 expert) {
      const u32 found = __ballot_sync(~0u, expert == own), row = next + __popc(found & (1u << lane) - 1);
      next += __popc(found);
      if (expert != own) return;
      arguments.tokens[row] = is_expert ? int(pair / arguments.top_k) : -1;
      arguments.rows[pair] = is_expert ? int(row) : -1;
    });
  }
};
