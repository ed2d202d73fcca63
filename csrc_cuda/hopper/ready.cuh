// Streamed input: a flag for each chunk of a's rows, which something else sets while the kernel runs.
#pragma once
#include "ptx/types.cuh"

struct Ready {
  const int* flags;
  u64 timeout_ns;
  u32 chunk_rows, rows;
  u32 first_tile_row;  // that of the pivot

  // By the thread that then hands those rows to the copy engine.
  INLINE void wait_for(u32 first_row, u32 count) const {
    for (u32 chunk = first_row / chunk_rows; chunk <= (min(first_row + count, rows) - 1) / chunk_rows;
         ++chunk) {
      for (const u64 start = now(); !is_set(chunk); __nanosleep(200)) {
        if (now() - start > timeout_ns) __trap();
      }
    }
    asm volatile("fence.proxy.async.global;" ::: "memory");
  }

 private:
  static INLINE u64 now() {
    u64 ns;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
    return ns;
  }

  INLINE bool is_set(u32 chunk) const {
    int flag;
    asm volatile("ld.acquire.sys.global.s32 %0, [%1];" : "=r"(flag) : "l"(flags + chunk) : "memory");
    return flag;
  }
};
