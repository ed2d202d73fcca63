// Instructions that move values between the lanes of a wave.
#pragma once
#include "simulator/machine.h"

namespace sim {

constexpr int kNoSource = -1;

struct Move {
  int value, source, otherwise;
};

inline void move_between_lanes() {
  int values[kWaveSize];
  for (int l = 0; l < kWaveSize; ++l) values[l] = slot<Move>(l).value;
  for (int l = 0; l < kWaveSize; ++l) {
    Move& move = slot<Move>(l);
    move.value = move.source == kNoSource ? move.otherwise : values[move.source];
  }
}

inline void broadcast() {
  for (int l = 1; l < kWaveSize; ++l) {
    if (slot<Move>(l).source != slot<Move>(0).source)
      fault("lanes 0 and %d give readlane different lanes", l);
  }
  move_between_lanes();
}

inline void ballot() {
  u64 mask = 0;
  for (int l = 0; l < kWaveSize; ++l) mask |= slot<u64>(l) << l;
  for (int l = 0; l < kWaveSize; ++l) slot<u64>(l) = mask;
}

// The lane that lane l reads under a DPP pattern. A row is 16 lanes.
inline int dpp_source(int pattern, int l) {
  const int row = l & ~15, place = l % 16, count = pattern % 16;
  if (pattern < 0x100) return (l & ~3) + (pattern >> l % 4 * 2 & 3);
  if (count && pattern / 16 == 0x10) return place + count < 16 ? l + count : kNoSource;
  if (count && pattern / 16 == 0x11) return place >= count ? l - count : kNoSource;
  if (count && pattern / 16 == 0x12) return row + (place + 16 - count) % 16;
  if (pattern == 0x140) return l ^ 15;
  if (pattern == 0x141) return l ^ 7;
  if (pattern == 0x142) return row ? row - 1 : l;  // under a broadcast, a row with no source reads itself
  if (pattern == 0x143) return l >= 32 ? 31 : l;
  fault("the DPP pattern %#x is not modelled", pattern);
}

}  // namespace sim

extern "C" {
int sim_update_dpp(int old, int value, int pattern, int rows, int banks, bool zero) {
  const int l = sim::lane_index();
  const bool enabled = (rows >> l / 16 & 1) && (banks >> l % 16 / 4 & 1);
  const sim::Move move = {value, enabled ? sim::dpp_source(pattern, l) : sim::kNoSource,
                          enabled && zero ? 0 : old};
  return sim::meet(CALL_SITE, move, sim::move_between_lanes).value;
}

int __builtin_amdgcn_ds_bpermute(int address, int value) {
  return sim::meet(CALL_SITE, sim::Move{value, address >> 2 & (sim::kWaveSize - 1), 0},
                   sim::move_between_lanes)
      .value;
}

int __builtin_amdgcn_readlane(int value, int lane) {
  return sim::meet(CALL_SITE, sim::Move{value, lane & (sim::kWaveSize - 1), 0}, sim::broadcast).value;
}

int __builtin_amdgcn_readfirstlane(int value) {
  return sim::meet(CALL_SITE, sim::Move{value, 0, 0}, sim::move_between_lanes).value;
}

unsigned long __builtin_amdgcn_ballot_w64(bool value) {
  return sim::meet(CALL_SITE, sim::u64(value), sim::ballot);
}

unsigned __builtin_amdgcn_ballot_w32(bool value) {
  return sim::meet(CALL_SITE, sim::u64(value), sim::ballot);
}

// Each nibble of the selectors names a lane of the other row of 16.
unsigned __builtin_amdgcn_permlanex16(unsigned, unsigned value, unsigned low, unsigned high, bool, bool) {
  const int l = sim::lane_index(), place = (sim::u64(high) << 32 | low) >> l % 16 * 4 & 15;
  return sim::meet(CALL_SITE, sim::Move{int(value), (l & ~15 ^ 16) + place, 0}, sim::move_between_lanes)
      .value;
}

void __builtin_amdgcn_wave_barrier() {
  sim::meet(CALL_SITE, 0, [] {});
}
}
