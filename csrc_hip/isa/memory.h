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
