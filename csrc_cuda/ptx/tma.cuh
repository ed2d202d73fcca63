// Boxes of a tensor through the copy engine (sm_90). Reads past the tensor's edges give zeros, and writes
// there are dropped.
#pragma once
#include "ptx/sync.cuh"

// Three dimensions, encoded by the driver. Must be a kernel argument.
struct alignas(64) TensorMap {
  u64 opaque[16];

  struct Corner {
    int x, y, z;
  };

  INLINE void prefetch_descriptor() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }

  // Safe even while the data is being written: all writes go through L2, so it never holds a stale copy.
  INLINE void prefetch_to_l2(Corner at, u64 policy) const {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%1, %2, %3}], %4;"
                 :
                 : "l"(this), "r"(at.x), "r"(at.y), "r"(at.z), "l"(policy)
                 : "memory");
  }

  // With `to_pair`, to that address and barrier in both blocks of a cluster of two.
  INLINE void load(u32 to, Corner at, Barrier& landed, bool to_pair, u64 policy) const {
#define LOAD(multicast, mask)                                                                          \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" multicast \
               ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], " mask "%7;"                           \
               :                                                                                       \
               : "r"(to), "l"(this), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(&landed)),    \
                 "h"(u16(0b11)), "l"(policy)                                                           \
               : "memory")
    if (to_pair) {
      LOAD(".multicast::cluster", "%6, ");
    } else {
      LOAD("", "");
    }
#undef LOAD
  }

  // A group of its own, for `wait_until_stores_are_read`.
  INLINE void store(u32 from, Corner at) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];\n"
        "cp.async.bulk.commit_group;"
        :
        : "l"(this), "r"(from), "r"(at.x), "r"(at.y), "r"(at.z)
        : "memory");
  }
};

// All of this thread's stores but the last few have left shared memory.
template <int kLeft>
INLINE void wait_until_stores_are_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kLeft) : "memory");
}
