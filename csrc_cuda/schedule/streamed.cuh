// The tile scheduler (schedule/scheduler.cuh) for `ready=`: one GEMM, with a flag for each chunk of a's rows,
// which a producer sets while the kernel runs. The dense order is rotated to start at the first chunk to
// come.
#pragma once
#include "schedule/scheduler.cuh"

class StreamedScheduler {
 public:
  struct Arguments {
    DenseScheduler::Arguments gemm;
    const int* flags;
    u64 timeout_ns;  // for each flag; then the kernel traps
    u32 chunk_rows;
    u32 first_tile_row;  // that of the pivot
  };
  static constexpr bool kWaitsForProducer = true;

  INLINE StreamedScheduler(const Arguments& arguments) : stream(arguments) {}

  INLINE bool has(u32 index) const { return DenseScheduler(stream.gemm).has(index); }

  INLINE WorkTile tile(u32 index) const {
    WorkTile found = DenseScheduler(stream.gemm).tile(index);
    found.row = (found.row + stream.first_tile_row) % stream.gemm.tile_rows;
    return found;
  }

  // By the thread that then loads those rows by TMA.
  INLINE void wait_for_rows(u32 first, u32 count) const {
    const u32 last = min(first + count, u32(stream.gemm.rows)) - 1;
    for (u32 chunk = first / stream.chunk_rows; chunk <= last / stream.chunk_rows; ++chunk) {
      for (const u64 start = now(); !is_set(chunk); __nanosleep(kPollNs)) {
        if (now() - start > stream.timeout_ns) __trap();
      }
    }
    asm volatile("fence.proxy.async.global;" ::: "memory");
  }

 private:
  static constexpr u32 kPollNs = 200;

  static INLINE u64 now() {
    u64 ns;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
    return ns;
  }

  INLINE bool is_set(u32 chunk) const {
    int flag;
    asm volatile("ld.acquire.sys.global.s32 %0, [%1];" : "=r"(flag) : "l"(stream.flags + chunk) : "memory");
    return flag;
  }

  const Arguments& stream;
};
