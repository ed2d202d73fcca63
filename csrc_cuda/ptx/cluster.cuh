// Clusters of blocks (sm_90), which can write to each other's shared memory.
#pragma once
#include "ptx/types.cuh"

// Every thread of the cluster arrives, unless it has exited. This orders no memory but published barriers.
INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
INLINE void publish_barriers_to_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// A barrier for every thread of the cluster, which orders memory as __syncthreads does.
INLINE void sync_cluster() {
  if constexpr (kHasClusters) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Where an address of this block's shared memory lies in that of another.
INLINE u32 address_in_block(u32 rank, u32 address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

INLINE uint4 load_from_block(u32 rank, u32 address) {
  uint4 v = {};
  if constexpr (kHasClusters) {
    asm volatile("ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(address_in_block(rank, address))
                 : "memory");
  }
  return v;
}

INLINE void arrive_in_block(u32 rank, u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(rank, barrier))
               : "memory");
}

// Stores in another block, and counts the bytes on a barrier there. That block must wait for them.
INLINE void send(u32 to, float value, u32 barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];"
               :
               : "r"(to), "f"(value), "r"(barrier)
               : "memory");
}
INLINE void send(u32 to, uint4 v, u32 barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
      :
      : "r"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(barrier)
      : "memory");
}
