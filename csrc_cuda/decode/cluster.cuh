// Where the blocks of a cluster split K: each sends its sums to the first, which adds them in order of rank.
//
// Such a cluster has one tile of rows. The sums land behind the first block's ring, as [sender][thread].
// With one block to a cluster, or before sm_90, all of this does nothing.
#pragma once
#include "ptx/cluster.cuh"
#include "ptx/sync.cuh"

template <class Schedule, int kThreads>
class ClusterSum {
 public:
  // By every thread, first.
  INLINE explicit ClusterSum(const Schedule& schedule) : schedule(schedule) {
    if (!splits_k()) return;
    if (threadIdx.x == 0 && Schedule::split() == 0) {
      const int results = schedule.operands.m * (schedule.end - schedule.begin);
      landed().init(1);
      landed().arrive_expecting((Schedule::splits() - 1) * results * sizeof(float));
      publish_barriers_to_cluster();
    }
    cluster_arrive();
  }

  // Returns once the first block is ready for sums.
  INLINE void start() const {
    if (splits_k()) cluster_wait();
  }

  // True in the block that must store the result, which `sum` then is.
  template <class Sum>
  INLINE bool add_up(Sum& sum) const {
    if (!splits_k()) return true;
    if (Schedule::split() > 0) {
      send(address_in_block(0, shared_address(inbox(Schedule::split()))), bit_cast<float>(sum),
           address_in_block(0, shared_address(&landed())));
      return false;
    }
    landed().wait(0);
#pragma unroll 1
    for (int sender = 1; sender < Schedule::splits(); ++sender) sum += bit_cast<Sum>(*inbox(sender));
    return true;
  }

 private:
  static INLINE bool splits_k() { return kHasClusters && Schedule::splits() > 1; }

  static INLINE Barrier& landed() {
    __shared__ Barrier instance;
    return instance;
  }

  INLINE float* inbox(int sender) const {
    char* behind_ring = dynamic_shared + schedule.partition.stages * schedule.stage_bytes();
    return reinterpret_cast<float*>(behind_ring) + (sender - 1) * kThreads + threadIdx.x;
  }

  const Schedule& schedule;
};
