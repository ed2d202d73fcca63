// Streamed input: a tile waits for the flags of the chunks that hold its tokens.
#pragma once
#include "isa/wave.h"

struct Ready {
  const int* flags;  // null for none
  u64 timeout;       // in ticks of the steady counter
  int chunk_rows;

  // By every thread. One wave polls.
  INLINE void wait_for(int first_token, int token_end) const {
    constexpr int kSleep = 32;  // in units of 64 cycles
    if (!flags) return;
    for (int chunk = first_token / chunk_rows; wave_index() == 0 && chunk <= (token_end - 1) / chunk_rows;
         ++chunk) {
      for (const u64 start = __builtin_readsteadycounter();
           !__builtin_amdgcn_readfirstlane(__atomic_load_n(flags + chunk, __ATOMIC_RELAXED));) {
        if (__builtin_readsteadycounter() - start > timeout) __builtin_trap();
        __builtin_amdgcn_s_sleep(kSleep);
      }
    }
    __syncthreads();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "");
  }
};
