// Loads and copies. They are volatile, so that the compiler moves none of them across a wait.
#pragma once
#include "ptx/types.cuh"

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

extern __shared__ __align__(128) char dynamic_shared[];
INLINE u32 dynamic_shared_address() { return shared_address(dynamic_shared); }

INLINE uint4 load_shared(u32 address) {
  uint4 v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

INLINE void store_shared(u32 address, u32 v) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(v) : "memory");
}
INLINE void store_shared(u32 address, uint2 v) {
  asm volatile("st.shared.v2.u32 [%0], {%1, %2};" ::"r"(address), "r"(v.x), "r"(v.y) : "memory");
}
INLINE void store_shared(u32 address, uint4 v) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(v.x), "r"(v.y), "r"(v.z),
               "r"(v.w)
               : "memory");
}

// Four matrices of 8 rows by 16 bytes. Lane l gives the address of row l % 8 of matrix l / 8, and gets from
// each matrix word l % 4 of row l / 4.
template <bool kTransposed>
INLINE uint4 load_matrices(u32 address) {
  uint4 v;
#define LDMATRIX(transposed)                                                                    \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" transposed ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)                                     \
               : "r"(address)                                                                   \
               : "memory")
  if constexpr (kTransposed) {
    LDMATRIX(".trans");
  } else {
    LDMATRIX("");
  }
#undef LDMATRIX
  return v;
}

// The reverse (sm_90).
template <bool kTransposed>
INLINE void store_matrices(u32 address, uint4 v) {
#define STMATRIX(transposed)                                                                    \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" transposed ".shared.b16 [%0], {%1, %2, %3, %4};" \
               :                                                                                \
               : "r"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)                           \
               : "memory")
  if constexpr (kTransposed) {
    STMATRIX(".trans");
  } else {
    STMATRIX("");
  }
#undef STMATRIX
}

// Only the first 16 lanes' addresses count.
INLINE void store_two_transposed_matrices(u32 address, uint2 v) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(address), "r"(v.x),
               "r"(v.y)
               : "memory");
}

// Never through the read-only path: under dependent launch, operands are written while this kernel runs.
INLINE uint4 load_global(const void* pointer) {
  uint4 v;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(pointer)
               : "memory");
  return v;
}

// The same for data that is read once, so that it does not push out what is read again.
INLINE uint4 load_once(const void* pointer) {
  uint4 v;
  asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(pointer)
               : "memory");
  return v;
}

template <int kBytes>
INLINE u32 load_element(const void* pointer) {
  u32 v;
  asm volatile("ld.global.u%2 %0, [%1];" : "=r"(v) : "l"(pointer), "n"(8 * kBytes) : "memory");
  return v;
}

// From L2, whatever this SM has read at that address before.
INLINE u32 load_current(const void* pointer) {
  u32 v;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(v) : "l"(pointer) : "memory");
  return v;
}

// A power of two of bytes, from 2 on, in registers.
template <int kBytes>
struct Words {
  u32 of[kBytes > 4 ? kBytes / 4 : 1];
};

#define DEFINE_LOAD_WORDS(name, space, Address, constraint)                                   \
  template <int kBytes>                                                                       \
  INLINE void name(Words<kBytes>& to, Address from) {                                         \
    if constexpr (kBytes <= 4) {                                                              \
      asm volatile("ld." space ".u%2 %0, [%1];"                                               \
                   : "=r"(to.of[0])                                                           \
                   : constraint(from), "n"(8 * kBytes)                                        \
                   : "memory");                                                               \
    } else if constexpr (kBytes == 8) {                                                       \
      asm volatile("ld." space ".v2.u32 {%0, %1}, [%2];"                                      \
                   : "=r"(to.of[0]), "=r"(to.of[1])                                           \
                   : constraint(from)                                                         \
                   : "memory");                                                               \
    } else {                                                                                  \
      _Pragma("unroll") for (int i = 0; i < kBytes / 4; i += 4) asm volatile(                 \
          "ld." space ".v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(to.of[i]), "=r"(to.of[i + 1]), \
          "=r"(to.of[i + 2]), "=r"(to.of[i + 3]) : constraint(from + 4 * i) : "memory");      \
    }                                                                                         \
  }
DEFINE_LOAD_WORDS(load_shared_words, "shared", u32, "r")
DEFINE_LOAD_WORDS(load_words_once, "global.cs", const char*, "l")
#undef DEFINE_LOAD_WORDS

INLINE float load_shared_float(u32 address) {
  Words<4> word;
  load_shared_words(word, address);
  return __uint_as_float(word.of[0]);
}
INLINE float2 load_shared_floats(u32 address) {
  Words<8> words;
  load_shared_words(words, address);
  return bit_cast<float2>(words);
}

INLINE void prefetch_to_l2(const void* pointer) { asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer)); }

// 16 bytes per lane, from global to shared memory (sm_80). Copies complete in the groups they were committed
// in.
INLINE void cp_async(u32 to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}
template <int kBytes>
INLINE void cp_async_or_zeros(u32 to, const void* from, bool inside) {
#define CP_ASYNC(cache)                                                                                      \
  asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async." cache ".shared.global [%0], [%1], %3, p; }" \
               :                                                                                             \
               : "r"(to), "l"(from), "r"(int(inside)), "n"(kBytes)                                           \
               : "memory")
  if constexpr (kBytes == kVectorBytes) {
    CP_ASYNC("cg");
  } else {
    CP_ASYNC("ca");
  }
#undef CP_ASYNC
}
// Does nothing unless `wanted`, with no branch. Zeros stand in unless `inside`, and nothing is read then.
INLINE void cp_async_if(bool wanted, u32 to, const void* from, bool inside) {
  asm volatile(
      "{ .reg .pred p, q; setp.ne.b32 p, %2, 0; setp.eq.b32 q, %3, 0;"
      "  @p cp.async.cg.shared.global [%0], [%1], 16, q; }"
      :
      : "r"(to), "l"(from), "r"(int(wanted)), "r"(int(inside))
      : "memory");
}
INLINE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }
INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kGroupsLeft>
INLINE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroupsLeft) : "memory");
}

// An L2 policy for data that is read once, so that it does not push out what is read again.
INLINE u64 evict_first_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// A multiple of 16 bytes through the copy engine, counted on an mbarrier (sm_90).
INLINE void cp_async_bulk(u32 to, const void* from, u32 bytes, u32 barrier, u64 policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], %4;"
      :
      : "r"(to), "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

// Safe even while the data is being written: all writes go through L2, so it never holds a stale copy.
INLINE void prefetch_bulk_to_l2(const void* from, u32 bytes, u64 policy) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from), "r"(bytes),
               "l"(policy)
               : "memory");
}
