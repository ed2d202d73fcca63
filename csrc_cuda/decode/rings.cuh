// Two ways to bring a schedule's stages into a ring in shared memory. To the warps that multiply they look
// alike:
//
//   start()    by every thread, first. False for a thread that only loads, once it has loaded everything.
//              Where the others have to wait for the previous kernel, they first do what it is given.
//   acquire()  waits for the next stage and returns its address.
//   release()  lets that stage be overwritten. It takes a value that depends on every load from the stage.
//
// A warp may read only its own slice of each row: kSliceBytes, starting at warp * kSliceBytes.
#pragma once
#include "decode/schedule.cuh"
#include "ptx/memory.cuh"
#include "ptx/sync.cuh"

// Hopper: one lane each of two more warps issues TMA bulk copies, a row at a time. With programmatic
// dependent launch (PDL) the kernel starts before the previous one ends, and keeps memory busy through the
// gap between them by fetching its first weights before it waits.
template <class Schedule, int kWarps>
class TmaRing {
 public:
  INLINE explicit TmaRing(const Schedule& schedule) : schedule(schedule) {}

  template <class Work>
  INLINE bool start(Work meanwhile) {
    const int producer = warp_index() - kWarps;
    if (producer == -1 && elect_one()) {
#pragma unroll 1
      for (int i = 0; i < schedule.partition.stages; ++i) {
        barriers().full[i].init(kProducers);
        barriers().empty[i].init(kWarps * kWarpSize);
      }
      fence_for_copy_engine();
    }
    __syncthreads();
    if (producer >= 0) {
      if (elect_one()) load_everything(producer);
      return false;
    }
    meanwhile();
    wait_for_previous_kernel();
    return true;
  }

  INLINE u32 acquire() {
    barriers().full[slot].wait(parity);
    return address();
  }

  // Every lane arrives, as racecheck does not see that one could stand for its warp.
  INLINE void release(u32 evidence) {
    barriers().empty[slot].arrive_after(evidence);
    advance();
  }

 private:
  using Cursor = typename Schedule::Cursor;
  static constexpr int kMaxStages = 16;
  static constexpr int kProducers = 2;  // one cannot issue short rows as fast as memory delivers them
  static_assert(kProducers == 2, "each takes one row of every pair");

  struct Barriers {
    Barrier full[kMaxStages], empty[kMaxStages];
  };

  static INLINE Barriers& barriers() {
    __shared__ Barriers instance;
    return instance;
  }

  INLINE u32 address() const { return dynamic_shared_address() + slot * schedule.stage_bytes(); }

  INLINE void advance() {
    if (++slot == schedule.partition.stages) slot = 0, parity ^= 1;
  }

  INLINE void load_everything(int producer) {
    const u64 policy = evict_first_policy();
    const DecodePartition& partition = schedule.partition;
    int index = 0;
    for (Cursor at = schedule.first(); !schedule.done(at); at = schedule.next(at), ++index) {
      if (index == partition.early_stages) {
        prefetch(at, producer, policy);
        wait_for_previous_kernel();
      }
      const int rows = schedule.tile_rows(at.row), bytes = schedule.row_bytes(at);
      Barrier& full = barriers().full[slot];
      barriers().empty[slot].wait(parity ^ 1);
      full.arrive_expecting(producer == 0 ? rows * bytes : 0);
      u32 to = address() + producer * partition.pitch;
      for_each_row(at, producer, [&](const char* from) {
        cp_async_bulk(to, from, bytes, shared_address(&full), policy);
        to += kProducers * partition.pitch;
      });
      advance();
    }
  }

  INLINE void prefetch(Cursor at, int producer, u64 policy) const {
#pragma unroll 1
    for (int i = 0; i < schedule.partition.prefetch_stages && !schedule.done(at);
         ++i, at = schedule.next(at)) {
      for_each_row(at, producer,
                   [&](const char* from) { prefetch_bulk_to_l2(from, schedule.row_bytes(at), policy); });
    }
  }

  // The rows of a stage that one producer copies.
  template <class Visit>
  INLINE void for_each_row(Cursor at, int producer, Visit visit) const {
    const char* from = schedule.source(at, producer);
    const int rows = schedule.tile_rows(at.row) - producer;
#pragma unroll
    for (int row = 0; row < kTileRows; row += kProducers, from += schedule.operands.pair_stride) {
      if (row >= rows) break;
      visit(from);
    }
  }

  const Schedule& schedule;
  int slot = 0;
  u32 parity = 0;
};

// Ampere and later: each warp copies the slice that it will read, so no warp ever waits for another.
template <class Schedule, int kSliceBytes>
class CpAsyncRing {
 public:
  INLINE explicit CpAsyncRing(const Schedule& schedule) : schedule(schedule), at(schedule.first()) {}

  template <class Work>
  INLINE bool start(Work /*meanwhile*/) {
#pragma unroll
    for (int i = 0; i < kStages; ++i) load_next();
    return true;
  }

  INLINE u32 acquire() {
    cp_async_wait<kStages - 1>();
    __syncwarp();
    return address();
  }

  INLINE void release(u32 /*evidence*/) {
    __syncwarp();
    load_next();
  }

 private:
  static constexpr int kStages = 512 / kSliceBytes;  // 64 KiB in all: CP_ASYNC_ROW_BYTES in kernels/decode.py
  static constexpr int kLanesPerRow = kSliceBytes / kVectorBytes;
  static_assert(kWarpSize % kLanesPerRow == 0, "one instruction copies whole rows of a slice");

  INLINE u32 address() const { return dynamic_shared_address() + slot * schedule.stage_bytes(); }

  INLINE void load_next() {
    if (!schedule.done(at)) {
      const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
      const int offset = warp * kSliceBytes + lane % kLanesPerRow * kVectorBytes;
      const int rows = offset < schedule.row_bytes(at) ? schedule.tile_rows(at.row) : 0;
#pragma unroll
      for (int first = 0; first < kTileRows; first += kWarpSize / kLanesPerRow) {
        const int row = first + lane / kLanesPerRow;
        if (row < rows)
          cp_async(address() + row * schedule.partition.pitch + offset, schedule.source(at, row) + offset);
      }
      at = schedule.next(at);
    }
    cp_async_commit();  // even when empty, so that the count of pending groups stays the same
    slot = (slot + 1) % kStages;
  }

  const Schedule& schedule;
  typename Schedule::Cursor at;
  int slot = 0;
};
