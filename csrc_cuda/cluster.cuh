// Clusters of blocks (sm_90), which can write to each other's shared memory.
#pragma once
#include "formats.cuh"

// Every thread of the cluster arrives, unless it has exited. This orders no memory but published barriers.
INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
INLINE void publish_barriers_to_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Stores at that address in another block, and counts four bytes on its barrier. That block must wait for
// them.
INLINE void send_to_block(u32 rank, u32 address, float value, u32 barrier) {
  asm volatile(
      "{ .reg .u32 to, counter;\n"
      "  mapa.shared::cluster.u32 to, %1, %0;\n"
      "  mapa.shared::cluster.u32 counter, %3, %0;\n"
      "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [to], %2, [counter]; }"
      :
      : "r"(rank), "r"(address), "f"(value), "r"(barrier)
      : "memory");
}
