// Waiting: among some warps, on asynchronous copies, and on the previous kernel.
#pragma once
#include "ptx/memory.cuh"

INLINE int lane_index() { return threadIdx.x % kWarpSize; }
INLINE int quad_index() { return lane_index() / 4; }  // within the warp: see ptx/mma.cuh

// Through a shuffle, which tells the compiler that branches on it keep a warp together.
INLINE u32 uniform(u32 value) { return __shfl_sync(~0u, value, 0); }
INLINE int warp_index() { return uniform(threadIdx.x / kWarpSize); }

// By a whole warp. The same value, which ptxas then keeps in a register, and does not compute again in a
// loop.
INLINE u32 kept(u32 value) { return __shfl_xor_sync(~0u, value, 0); }

// By a whole warp: an exclusive scan, from zero.
template <class Combine>
INLINE u32 of_earlier_lanes(u32 own, Combine combine) {
#pragma unroll
  for (int lanes = 1; lanes < kWarpSize; lanes *= 2) {
    const u32 earlier = __shfl_up_sync(~0u, own, lanes);
    own = combine(own, lane_index() >= lanes ? earlier : 0);
  }
  return __shfl_up_sync(~0u, own, 1) * (lane_index() > 0);
}

// Zero, but not before `evidence` is known: no grid of ours is 3-D, which the compiler cannot know.
INLINE u32 zero_after(u32 evidence) { return evidence & (gridDim.z - 1); }

// True in one lane of the warp (sm_90). Behind it, the compiler can keep addresses in uniform registers.
INLINE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// A barrier among kThreads threads of the block, apart from the one that __syncthreads uses.
template <int kThreads>
INLINE void sync_threads(u32 barrier = 1) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

// Programmatic dependent launch (sm_90). The next kernel's blocks may start as soon as there is room for
// them, and must then neither read what earlier kernels write nor write anything, until they have waited.
INLINE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

// Only then is an unknown kernel let in: Inductor's read the results of older ones before their own wait.
INLINE void wait_for_previous_kernel(bool let_next_start = true) {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (let_next_start) let_next_kernel_start();
}

// Lets the copy engine see this thread's earlier writes to shared memory, new barriers among them (sm_90).
INLINE void fence_for_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// An mbarrier in shared memory (sm_90). A phase ends when all arrivals and all expected bytes have come.
struct Barrier {
  u64 state;

  INLINE void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives once `evidence` has been computed. An arrival can overtake loads from shared memory that queue
  // behind global ones, and the copy engine would then overwrite what they have yet to read. A proxy fence
  // would prevent that too, but it also waits for the global loads.
  INLINE void arrive_after(u32 evidence) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this) + zero_after(evidence))
                 : "memory");
  }

  // Arrives once this thread's copies by cp.async have landed.
  INLINE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  INLINE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Returns once the phase of this parity has ended. A new barrier counts as having ended one of parity 1.
  INLINE void wait(u32 parity) {
    constexpr u32 kTries = ~0u;  // over a minute: a lost arrival becomes an error, not a hung GPU
    for (u32 tries = 0; !try_wait(parity); ++tries) {
      if (tries == kTries) __trap();
    }
  }

 private:
  INLINE bool try_wait(u32 parity) {
    u32 ended;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(ended)
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
    return ended;
  }
};
