// Two ways to bring a schedule's stages into a ring in shared memory. To the warps that multiply they look
// alike:
//
//   start()    by every thread, first. False for a thread that only loads, once it has loaded everything.
//   acquire()  waits for the next stage and returns its address.
//   release()  lets that stage be overwritten.
//
// A warp may read only its own slice of each row: kSliceBytes, starting at warp * kSliceBytes.
#pragma once
#include "decode_schedule.cuh"
#include "memory.cuh"
#include "sync.cuh"

// Hopper: one more warp feeds the copy engine, a lane to a row. The kernel is launched to overlap the
// previous one, and keeps memory busy through the gap between them by fetching its first weights before it
// waits.
template <class Schedule, int kWarps, int kSliceBytes>
class BulkRing {
 public:
  INLINE explicit BulkRing(const Schedule& schedule) : schedule(schedule) {}

  INLINE bool start() {
    let_next_kernel_start();
    if (threadIdx.x < schedule.partition.stages) {
      barriers().full[threadIdx.x].init(1);
      barriers().empty[threadIdx.x].init(kWarps);
    }
    __syncthreads();
    if (threadIdx.x >= kWarps * kWarpSize) {
      load_everything();
      return false;
    }
    wait_for_previous_kernel();
    return true;
  }

  INLINE u32 acquire() {
    barriers().full[slot].wait(parity);
    return address();
  }

  INLINE void release() {
    __syncwarp();
    if (threadIdx.x % kWarpSize == 0) barriers().empty[slot].arrive();
    advance();
  }

 private:
  using Cursor = typename Schedule::Cursor;
  static constexpr int kMaxStages = 16;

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

  INLINE void load_everything() {
    const int lane = threadIdx.x % kWarpSize;
    const u64 policy = evict_first_policy();
    Cursor at = schedule.first();
    for (int i = 0; i < schedule.partition.early_stages && !schedule.done(at); ++i, at = schedule.next(at)) {
      load(at, lane, policy);
    }
    Cursor ahead = at;
    for (int i = 0; i < schedule.partition.prefetch_stages && !schedule.done(ahead); ++i) {
      if (lane < schedule.tile_rows(ahead.row)) {
        prefetch_bulk_to_l2(schedule.source(ahead, lane), schedule.row_bytes(ahead), policy);
      }
      ahead = schedule.next(ahead);
    }
    wait_for_previous_kernel();
    for (; !schedule.done(at); at = schedule.next(at)) {
      barriers().empty[slot].wait(parity ^ 1);
      load(at, lane, policy);
    }
  }

  INLINE void load(Cursor at, int lane, u64 policy) {
    Barrier& full = barriers().full[slot];
    const int rows = schedule.tile_rows(at.row), bytes = schedule.row_bytes(at);
    __syncwarp();  // every lane has seen the slot empty before it can fill, and so be emptied, again
    if (lane == 0) full.arrive_expecting(rows * bytes);
    __syncwarp();
    if (lane < rows) {
      const u32 to = address() + lane * schedule.partition.pitch;
      cp_async_bulk(to, schedule.source(at, lane), bytes, shared_address(&full), policy);
    }
    advance();
  }

  const Schedule& schedule;
  int slot = 0;
  u32 parity = 0;
};

// Ampere and later: each warp copies the slice that it will read, so no warp ever waits for another.
template <class Schedule, int kWarps, int kSliceBytes>
class WarpRing {
 public:
  INLINE explicit WarpRing(const Schedule& schedule) : schedule(schedule), at(schedule.first()) {}

  INLINE bool start() {
#pragma unroll
    for (int i = 0; i < kStages; ++i) load_next();
    return true;
  }

  INLINE u32 acquire() {
    cp_async_wait<kStages - 1>();
    __syncwarp();
    return address();
  }

  INLINE void release() {
    __syncwarp();
    load_next();
  }

 private:
  static constexpr int kStages = 2;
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
