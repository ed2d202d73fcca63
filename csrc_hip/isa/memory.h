// Loads from global memory: into registers, and straight into LDS.
#pragma once
#include "isa/arch.h"
#include "isa/types.h"

// Zeros stand in for what lies past an edge.
INLINE Vector load(const u16* from, bool inside) {
  return inside ? *reinterpret_cast<const Vector*>(from) : Vector{};
}

// A non-temporal load: for data that is read once, so that it does not evict what is read again.
INLINE Vector load_once(const u16* from, bool inside) {
  return inside ? __builtin_nontemporal_load(reinterpret_cast<const Vector*>(from)) : Vector{};
}

// Buffer loads: a base in scalar registers, and a 32-bit offset for each lane. An offset of kOutside, or any
// in a buffer that is not `open`, reads zeros and touches nothing. So edges need no branch, and the compiler
// can count the loads in flight.
struct Buffer {
  static constexpr u32 kOutside = 1u << 31;

  __amdgpu_buffer_rsrc_t resource;

  INLINE Buffer(const u8* base, bool open = true)
      : resource(__builtin_amdgcn_make_buffer_rsrc(const_cast<u8*>(base), 0, open ? kOutside : 0, kRaw)) {}

  // With kOnce the load is non-temporal.
  template <int kWords, bool kOnce = false>
  INLINE Vec<u32, kWords> load(u32 offset) const {
    constexpr int kPolicy = !kOnce ? 0 : arch::kMatrix == arch::Matrix::kRdna4 ? 1 : 2;
    if constexpr (kWords == 4) {
      return __builtin_amdgcn_raw_buffer_load_b128(resource, offset, 0, kPolicy);
    } else if constexpr (kWords == 2) {
      return __builtin_amdgcn_raw_buffer_load_b64(resource, offset, 0, kPolicy);
    } else {
      return __builtin_amdgcn_raw_buffer_load_b32(resource, offset, 0, kPolicy);
    }
  }

 private:
  // The descriptor's last word, for 32-bit data whose offsets are checked against the size.
  static constexpr int kRaw = arch::kHasMfma ? 0x00020000 : 0x31004000;
};

// CDNA's load past the registers. `to` is the same in every lane, and lane l's bytes land
// l * arch::kLdsLoadBytes after it.
INLINE void load_to_lds(void* to, const u16* from) {
  const auto global = (__attribute__((address_space(1))) void*)from;
  const auto lds = (__attribute__((address_space(3))) void*)to;
  __builtin_amdgcn_global_load_lds(global, lds, arch::kLdsLoadBytes == 16 ? 16 : 4, 0, 0);
}

// CDNA's s_waitcnt vmcnt(0): this wave's loads have landed.
INLINE void wait_for_loads() { __builtin_amdgcn_s_waitcnt(0x0f70); }

// A kernel argument, read again in each turn of a loop. Or the compiler would hold all its fields, and what
// follows from them, in more registers than there are. `turn` is below 2^31.
template <class Argument>
INLINE const Argument& afresh(const Argument& argument, u32 turn) {
  return (&argument)[turn >> 31];
}
