// The tile scheduler (schedule/scheduler.cuh) for `ready=`: one GEMM, with a flag for each chunk of a's rows,
// which a producer sets while the kernel runs. The dense order is rotated to start at the first chunk to
// come.
#pragma once
#include "schedule/scheduler.cuh"

// Traps if the flag is not set in time.
INLINE void wait_for_flag(const int* flag, u64 timeout_ns) {
  constexpr u32 kPollNs = 200;
  const auto now = [] {
    u64 ns;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
    return ns;
  };
  const auto is_set = [&] {
    int value;
    asm volatile("ld.acquire.sys.global.s32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
    return value;
  };
  for (const u64 start = now(); !is_set(); __nanosleep(kPollNs)) {
    if (now() - start > timeout_ns) __trap();
  }
}

class StreamedScheduler : public FixedSchedule {
 public:
  struct Arguments {
    DenseScheduler::Arguments gemm;
    const int* flags;
    u64 timeout_ns;  // for each flag; then the kernel traps
    u32 chunk_rows;
    u32 first_tile_row;  // that of the pivot
  };
  static constexpr bool kWaitsForProducer = true;

  INLINE StreamedScheduler(const Arguments& arguments, const Table&) : stream(arguments) {}

  INLINE bool has(u32 index) const { return DenseScheduler(stream.gemm).has(index); }

  INLINE WorkTile tile(u32 index) const {
    WorkTile found = DenseScheduler(stream.gemm).tile(index);
    found.row = (found.row + stream.first_tile_row) % stream.gemm.tile_rows;
    return found;
  }

  // By the thread that then loads those rows by TMA.
  INLINE void wait_for_rows(u32 first, u32 count) const {
    const u32 last = min(first + count, u32(stream.gemm.rows)) - 1;
    for (u32 chunk = first / stream.chunk_rows; chunk <= last / stream.chunk_rows; ++chunk)
      wait_for_flag(stream.flags + chunk, stream.timeout_ns);
    asm volatile("fence.proxy.async.global;" ::: "memory");
  }

 private:
  const Arguments& stream;
};
