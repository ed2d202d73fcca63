// Split-K in one launch: a counter for each tile tells the last of its workgroups to finish the results.
//
// Scratch memory holds anything, and memory that is kept between calls cannot be shared by streams and
// graphs. So a counter needs no zeroing: it counts only under a tag of 56 bits, and the last workgroup takes
// the tag away again. Other data would be mistaken for a counter with a chance of 2^-56.
#pragma once
#include "isa/types.h"

// By every thread, after its writes. In the last of `count` workgroups it returns true, and the others'
// writes can be read. `count` is below 256, and the tag's lowest byte is zero.
INLINE bool arrives_last(u64* counter, u64 tag, u32 count) {
  __shared__ int is_last;
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent");
  __syncthreads();
  if (threadIdx.x == 0) {
    u64 seen = __scoped_atomic_load_n(counter, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE), next;
    do {
      const u64 arrived = ((seen ^ tag) < count ? seen ^ tag : 0) + 1;
      next = arrived == count ? 0 : tag | arrived;
    } while (!__scoped_atomic_compare_exchange_n(counter, &seen, next, false, __ATOMIC_ACQ_REL,
                                                 __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE));
    is_last = !next;
  }
  __syncthreads();
  if (!is_last) return false;
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "agent");
  return true;
}
