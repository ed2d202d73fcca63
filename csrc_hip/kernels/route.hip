// A mixture of experts' first launch: sorts the (token, expert) pairs by expert, keeping their order, and
// copies each pair's token to its sorted place.
//
// The grid is experts by shares. Each workgroup counts its way through all the ids, so none waits for
// another, and nothing is atomic. Each wave has a run of the ids. The shares take turns at the copying. Ids
// outside the experts count as one more expert, whose pairs get a place of -1.
//
// Config: kThreads.
#include "isa/memory.h"
#include "isa/wave.h"

constexpr int kWaves = Config::kThreads / kWaveSize;

struct Arguments {
  const u16* x;
  i64 x_stride;
  const void* ids;
  u16* sorted;  // [pairs, k]
  int* ends;    // for each expert
  int* places;  // for each pair
  int ids_are_wide, copies_unused, pairs, top_k, experts, k;
};

// Past the last pair, more than any.
INLINE int expert_of(const Arguments& args, int pair) {
  if (pair >= args.pairs) return args.experts + 1;
  const i64 id =
      args.ids_are_wide ? static_cast<const i64*>(args.ids)[pair] : static_cast<const int*>(args.ids)[pair];
  return u64(id) < u64(args.experts) ? int(id) : args.experts;
}

INLINE int lanes_where(bool condition) { return __builtin_popcountll(ballot(condition)); }

// By a wave.
INLINE void put(const Arguments& args, int pair, i64 place, bool is_used) {
  if (lane_index() == 0) args.places[pair] = is_used ? place : -1;
  if (!is_used && !args.copies_unused) return;
  const u16* token = args.x + pair / args.top_k * args.x_stride;
#pragma unroll 4
  for (int at = lane_index() * kPerVector; at < args.k; at += kWaveSize * kPerVector)
    *reinterpret_cast<Vector*>(args.sorted + place * args.k + at) = load(token + at, true);
}

extern "C" __global__ __launch_bounds__(Config::kThreads) void route(Arguments args) {
  __shared__ int of_earlier_experts[kWaves], of_this_expert[kWaves];
  const int expert = blockIdx.x, wave = wave_index(), lane = lane_index();
  const int length = ceil_div(args.pairs, kWaves), begin = wave * length,
            end = min(args.pairs, begin + length);
  const auto own_expert = [&](int start) {
    return expert_of(args, start + lane < end ? start + lane : args.pairs);
  };

  int earlier = 0, own = 0;
  for (int start = begin; start < end; start += kWaveSize) {
    const int id = own_expert(start);
    earlier += lanes_where(id < expert), own += lanes_where(id == expert);
  }
  if (lane == 0) of_earlier_experts[wave] = earlier, of_this_expert[wave] = own;
  __syncthreads();

  int place = 0, last = 0;
  for (int other = 0; other < kWaves; ++other) {
    place += of_earlier_experts[other] + (other < wave ? of_this_expert[other] : 0);
    last += of_earlier_experts[other] + of_this_expert[other];
  }
  if (threadIdx.x == 0 && blockIdx.y == 0 && expert < args.experts) args.ends[expert] = last;
  for (int start = begin; own && start < end; start += kWaveSize) {
    for (u64 found = ballot(own_expert(start) == expert); found; found &= found - 1, ++place) {
      if (place % gridDim.y == blockIdx.y)
        put(args, start + __builtin_ctzll(found), place, expert < args.experts);
    }
  }
}
