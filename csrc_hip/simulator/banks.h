// Counts LDS bank conflicts: the cycles beyond the first that each group of lanes takes for an instruction.
//
// Lanes run one at a time, so each notes its accesses, and the nth that lanes make from one place in the code
// are taken for one instruction. A group is as many consecutive lanes as the banks are wide; but 16-byte
// reads pair each four lanes with four of the next 16, as on CDNA.
#pragma once
#include "simulator/machine.h"

namespace sim::banks {

constexpr u32 kBanks = arch::kLdsBanks;
constexpr u32 kMaxInstructions = 1024;

struct Instruction {
  const void* site;
  u32 bytes;
  bool writes;
  u64 lanes;
  u32 offsets[kWaveSize];
};

inline Instruction instructions[kMaxInstructions];
inline u32 count;

inline void note(const void* site, u64 offset, u64 bytes, bool writes) {
  const u64 own = 1ul << lane_index();
  u32 i = 0;
  while (i < count && (instructions[i].site != site || instructions[i].lanes & own)) ++i;
  if (i == kMaxInstructions)
    fault("too many LDS accesses between two cross-lane instructions to count conflicts");
  if (i == count) instructions[count++] = {site, u32(bytes), writes, 0, {}};
  instructions[i].lanes |= own, instructions[i].offsets[lane_index()] = offset;
}

inline u32 group_of(const Instruction& instruction, u32 l) {
  if (instruction.bytes == 16 && !instruction.writes) {
    const u32 quad = l % 16 / 4 ^ l / 16 % 2;
    return l / 32 * 4 + (kBanks == 32 ? quad : quad == 1 || quad == 2);
  }
  return l * (instruction.bytes < 4 ? 4 : instruction.bytes) / (4 * (instruction.writes ? 32 : kBanks));
}

// When the wave has stopped.
inline void settle() {
  for (; count; --count) {
    const Instruction& each = instructions[count - 1];
    const u32 banks = each.writes ? 32 : kBanks;
    for (u64 left = each.lanes; left;) {
      const u32 group = group_of(each, __builtin_ctzl(left));
      u32 words[kBanks][kWaveSize], depth[kBanks] = {}, deepest = 1;
      for (u32 l = 0; l < kWaveSize; ++l) {
        if (!(left >> l & 1) || group_of(each, l) != group) continue;
        left &= ~(1ul << l);
        for (u32 word = each.offsets[l] / 4; word <= (each.offsets[l] + each.bytes - 1) / 4; ++word) {
          u32 *known = words[word % banks], &found = depth[word % banks], at = 0;
          while (at < found && known[at] != word) ++at;
          if (at == found) known[found++] = word;
          deepest = found > deepest ? found : deepest;
        }
      }
      launch->bank_conflicts += deepest - 1;
    }
  }
}

}  // namespace sim::banks
