// Sorts the pairs of a layer of experts by expert, and stably. It moves only indices.
//
// Block e finds the pairs of expert e; the last block takes those with no expert. Each reads all the ids, to
// count the pairs that come before its own, so no block waits for another. It notes its own with a bit each,
// in dynamic shared memory, and then numbers them.
//
// Config (kernels/moe/grouped.py): kThreads in a block.
#include "moe/routing.cuh"
#include "ptx/sync.cuh"

template <class Config>
struct SortPairs {
  static constexpr int kWarps = Config::kThreads / kWarpSize, kInFlight = 8;

  struct Arguments {
    Routing routing;
    int* ends;  // of each expert's rows
    int* rows;  // of each pair, or -1 where it has no expert
    u32 pairs;
  };

  static INLINE void run(const Arguments& arguments) {
    if constexpr (kHasDependentLaunch) wait_for_previous_kernel();
    const u32 own = blockIdx.x, warp = warp_index(), lane = lane_index();
    u32* const marks = reinterpret_cast<u32*>(dynamic_shared);  // each word has those of 32 pairs
    const u32 words = (arguments.pairs + kWarpSize - 1) / kWarpSize, each = (words + kWarps - 1) / kWarps;
    const u32 begin = warp * each, end = min(begin + each, words);
    const u32 end_pair = min(end * kWarpSize, arguments.pairs);

    u32 earlier = 0, equal = 0;
#pragma unroll 1
    for (u32 first = begin; first < end; first += kInFlight) {
      u32 experts[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        experts[i] = arguments.routing.expert(min((first + i) * kWarpSize + lane, end_pair - 1));
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const bool is_pair = (first + i) * kWarpSize + lane < end_pair;
        const u32 found = __ballot_sync(~0u, is_pair && experts[i] == own);
        earlier += is_pair && experts[i] < own, equal += __popc(found);
        if (lane == 0 && first + i < end) marks[first + i] = found;
      }
    }

    __shared__ uint2 counts[kWarps];
    earlier = __reduce_add_sync(~0u, earlier);
    if (lane == 0) counts[warp] = {earlier, equal};
    __syncthreads();
    const uint2 other = lane < kWarps ? counts[lane] : uint2{};
    const bool is_expert = own < arguments.routing.experts;
    const u32 last = __reduce_add_sync(~0u, other.x + other.y);
    if (is_expert && threadIdx.x == 0) arguments.ends[own] = last;

    u32 next = __reduce_add_sync(~0u, other.x + (lane < warp ? other.y : 0));
#pragma unroll 1
    for (u32 word = begin + lane; equal && word - lane < end; word += kWarpSize) {
      u32 found = word < end ? marks[word] : 0,
          row = next + of_earlier_lanes(__popc(found), [](u32 x, u32 y) { return x + y; });
      next += __reduce_add_sync(~0u, __popc(found));
      for (; found; found &= found - 1, ++row)
        arguments.rows[word * kWarpSize + __ffs(found) - 1] = is_expert ? int(row) : -1;
    }
  }
};
