// Moving data: into a wave's registers, into LDS, and between its lanes.
#pragma once
#include "formats.h"

#ifdef __gfx1100__
constexpr int kWaveSize = 32;
#else
constexpr int kWaveSize = 64;
#endif

INLINE int lane_index() { return threadIdx.x % kWaveSize; }

// In a scalar register, so that branches on it cost no lane masks.
INLINE int wave_index() { return __builtin_amdgcn_readfirstlane(threadIdx.x / kWaveSize); }

// Orders the wave's own LDS accesses, which the hardware does anyway: this binds only the compiler.
INLINE void sync_wave() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

// Zeros stand in for what lies past an edge.
INLINE Vector load(const u16* from, bool inside) {
  return inside ? *reinterpret_cast<const Vector*>(from) : Vector{};
}

// For data that is read once, so that it does not push out of the caches what is read again.
INLINE Vector load_once(const u16* from, bool inside) {
  return inside ? __builtin_nontemporal_load(reinterpret_cast<const Vector*>(from)) : Vector{};
}

// The rest is CDNA's.
#ifndef __gfx1100__

#ifdef __gfx950__
#define LDS_LOAD_BYTES 16
#else
#define LDS_LOAD_BYTES 4
#endif

// Past the registers. `to` is the same in every lane, and lane l's bytes land l * LDS_LOAD_BYTES after it.
INLINE void load_to_lds(void* to, const u16* from) {
  __builtin_amdgcn_global_load_lds((__attribute__((address_space(1))) void*)from,
                                   (__attribute__((address_space(3))) void*)to, LDS_LOAD_BYTES, 0, 0);
}

// s_waitcnt vmcnt(0): this wave's loads have landed.
INLINE void wait_for_loads() { __builtin_amdgcn_s_waitcnt(0x0f70); }

constexpr int kRowShiftRight = 0x110, kBroadcast15 = 0x142, kBroadcast31 = 0x143;

// Another lane's value, by a DPP pattern; `otherwise` with no source, or in a row of 16 that is masked out.
template <int kPattern, int kRowMask = 0xf>
INLINE float dpp(float value, float otherwise = 0) {
  const int old = bit_cast<int>(otherwise), bits = bit_cast<int>(value);
  return bit_cast<float>(__builtin_amdgcn_update_dpp(old, bits, kPattern, kRowMask, 0xf, false));
}

// The sum over the wave, in every lane.
INLINE float wave_sum(float value) {
  value += dpp<kRowShiftRight + 1>(value);
  value += dpp<kRowShiftRight + 2>(value);
  value += dpp<kRowShiftRight + 4>(value);
  value += dpp<kRowShiftRight + 8>(value);
  value += dpp<kBroadcast15, 0b1010>(value);
  value += dpp<kBroadcast31, 0b1100>(value);
  return bit_cast<float>(__builtin_amdgcn_readlane(bit_cast<int>(value), kWaveSize - 1));
}
#endif
