// How the Hopper kernel adds up the accumulators of teams, and of splits of K, always in the same order.
#pragma once
#include "ptx/accumulator.cuh"
#include "ptx/cluster.cuh"
#include "ptx/memory.cuh"
#include "ptx/sync.cuh"

// Behind a cast of its own the compiler keeps accumulators as bits too, and copies them as wgmma writes them.
INLINE u32 bits_of(int sum) { return sum; }
INLINE u32 bits_of(float sum) {
  u32 bits;
  asm volatile("mov.b32 %0, %1;" : "=r"(bits) : "f"(sum));
  return bits;
}
template <class Sum>
INLINE uint4 bits_of(const Accumulator<Sum>& acc) {
  return {bits_of(acc.value[0]), bits_of(acc.value[1]), bits_of(acc.value[2]), bits_of(acc.value[3])};
}

template <class Sum>
INLINE void add_from_shared(Accumulator<Sum>& acc, u32 address) {
  const uint4 v = load_shared(address);
  acc.value[0] += bit_cast<Sum>(v.x), acc.value[1] += bit_cast<Sum>(v.y);
  acc.value[2] += bit_cast<Sum>(v.z), acc.value[3] += bit_cast<Sum>(v.w);
}

// Through the other teams' output buffers. True in the first team, which then has the totals.
template <int kTeams, int kTeamWarps, int kBufferBytes, class Sum, int kFragments>
INLINE bool add_across_teams(Accumulator<Sum> (&acc)[kFragments], u32 warp, u32 own_buffer) {
  constexpr int kFragmentBytes = kWarpSize * kVectorBytes;
  static_assert(kFragments * kFragmentBytes <= kBufferBytes, "a buffer takes a warp's accumulators");
  const u32 own = own_buffer + lane_index() * kVectorBytes, barrier = 1 + warp % kTeamWarps;
  if (warp >= kTeamWarps) {
#pragma unroll
    for (int j = 0; j < kFragments; ++j) store_shared(own + j * kFragmentBytes, bits_of(acc[j]));
  }
  sync_threads<kTeams * kWarpSize>(barrier);
  if (warp < kTeamWarps) {
#pragma unroll
    for (int i = kFragments; i < kTeams * kFragments; ++i) {
      const int team = i / kFragments, j = i % kFragments;
      add_from_shared(acc[j], own + team * kTeamWarps * kBufferBytes + j * kFragmentBytes);
    }
  }
  sync_threads<kTeams * kWarpSize>(barrier);
  return warp < kTeamWarps;
}

// Split-K through distributed shared memory. The totals of the warps at place p belong to CTA p % blocks: the
// same warp of each other CTA sends its accumulators there, as they lie in registers. Such a cluster has one
// tile. Its barriers must be ready in all CTAs before any sends.
//
// True in the warp that then has the totals. `landed` is this warp's barrier, for one arrival.
template <class Warps, class Sum, int kFragments>
INLINE bool add_across_cluster(Accumulator<Sum> (&acc)[kFragments], int warp, u32 inboxes, Barrier& landed) {
  constexpr int kFragmentBytes = kWarpSize * sizeof(Accumulator<Sum>), kBytes = kFragments * kFragmentBytes;
  const u32 rank = blockIdx.y, blocks = gridDim.y, owner = Warps::place(warp) % blocks;
  const u32 received = Warps::place(warp) / blocks * Warps::kSides + Warps::side(warp);  // before this warp's
  const u32 inbox = inboxes + received * (blocks - 1) * kBytes + lane_index() * sizeof(Accumulator<Sum>);
  if (rank != owner) {
    const u32 to = address_in_block(owner, inbox + (rank - (rank > owner)) * kBytes);
    const u32 counter = address_in_block(owner, shared_address(&landed));
#pragma unroll
    for (int j = 0; j < kFragments; ++j) send(to + j * kFragmentBytes, bits_of(acc[j]), counter);
    return false;
  }
  if (lane_index() == 0) landed.arrive_expecting((blocks - 1) * kBytes);
  landed.wait(0);
#pragma unroll 1
  for (u32 sender = 0; sender < blocks - 1; ++sender) {
#pragma unroll
    for (int j = 0; j < kFragments; ++j)
      add_from_shared(acc[j], inbox + sender * kBytes + j * kFragmentBytes);
  }
  return true;
}
