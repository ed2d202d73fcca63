// A lane's place in its wave, and moving values between lanes.
#pragma once
#include "isa/arch.h"
#include "isa/types.h"

using arch::kWaveSize;

INLINE int lane_index() { return threadIdx.x % kWaveSize; }

// In a scalar register, so that branches on it cost no lane masks.
INLINE int wave_index() { return __builtin_amdgcn_readfirstlane(threadIdx.x / kWaveSize); }

// Orders the wave's own LDS accesses, which the hardware does anyway: this binds only the compiler.
INLINE void sync_wave() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

template <class Value>
INLINE Value from_lane(int lane, Value value) {
  return bit_cast<Value>(__builtin_amdgcn_ds_bpermute(sizeof(int) * lane, bit_cast<int>(value)));
}

// The largest value in each run of kLanes lanes, in all of them.
template <int kLanes = kWaveSize>
INLINE int wave_max(int value) {
#pragma unroll
  for (int lanes = 1; lanes < kLanes; lanes *= 2) value = max(value, from_lane(lane_index() ^ lanes, value));
  return value;
}

// A bit for each lane.
template <int kLanes = kWaveSize>
INLINE u64 ballot(bool value) {
  if constexpr (kLanes == 64) {
    return __builtin_amdgcn_ballot_w64(value);
  } else {
    return __builtin_amdgcn_ballot_w32(value);
  }
}

// DPP patterns. Only CDNA has the broadcasts.
constexpr int kRowShiftRight = 0x110, kBroadcast15 = 0x142, kBroadcast31 = 0x143;

// Another lane's value, by a DPP pattern; `otherwise` with no source, or in a row of 16 that is masked out.
template <int kPattern, int kRowMask = 0xf>
INLINE float dpp(float value, float otherwise = 0) {
  const int old = bit_cast<int>(otherwise), bits = bit_cast<int>(value);
  return bit_cast<float>(__builtin_amdgcn_update_dpp(old, bits, kPattern, kRowMask, 0xf, false));
}

// The sum over a wave of 64, in every lane.
INLINE float wave_sum(float value) {
  value += dpp<kRowShiftRight + 1>(value);
  value += dpp<kRowShiftRight + 2>(value);
  value += dpp<kRowShiftRight + 4>(value);
  value += dpp<kRowShiftRight + 8>(value);
  value += dpp<kBroadcast15, 0b1010>(value);
  value += dpp<kBroadcast31, 0b1100>(value);
  return bit_cast<float>(__builtin_amdgcn_readlane(bit_cast<int>(value), kWaveSize - 1));
}
