// Which tokens a tile takes, and which weights, as a policy. The tokens are cut into `slots`, and
// `at<kTokens>(slot)` gives the range of each, which may be empty.
#pragma once
#include "isa/types.h"

struct TokenRange {
  static constexpr int kNoWeights = -1;

  int member;  // of the batch, or the group; with kNoWeights the results are zeros
  int first, end;

  INLINE bool is_empty() const { return first >= end; }
};

// One matrix, or several of one shape.
struct BatchedTokens {
  static constexpr bool kIsGrouped = false;

  u32 slots, slots_per_member;
  u32 rotation;  // the tile along M at which the first slot starts; less than slots_per_member
  int m;

  template <int kTokens>
  INLINE TokenRange at(u32 slot) const {
    const u32 member = slots == slots_per_member ? 0 : slot / slots_per_member;
    const u32 tile = slot - member * slots_per_member + rotation;
    const int first = (tile < slots_per_member ? tile : tile - slots_per_member) * kTokens;
    return {int(member), first, min(m, first + kTokens)};
  }
};

// A grouped GEMM, whose groups end where the device says. The rows after the last are one more group.
//
// Each group's first slot follows from where it starts, so a binary search finds a slot's group, with no scan
// and no launch before. Group g starts at slot start / kTokens + g, which leaves room for all its tiles. With
// `slot_per_row`, which gives fewer slots to few tokens, a tile has the slot of its first row.
//
// Ends that fall or pass M give ranges that may overlap, but stay within M.
struct GroupedTokens {
  static constexpr bool kIsGrouped = true;

  const int* ends;
  u32 slots;
  int groups, m, slot_per_row;

  template <int kTokens>
  INLINE TokenRange at(int slot) const {
    const auto first_slot = [&](int group, u32 start) {
      return int(slot_per_row ? start : start / kTokens + group);
    };
    int group = 0, start = 0, beyond = groups + 1, end = m;
#pragma nounroll
    while (beyond - group > 1) {
      const int middle = (group + beyond) / 2, edge = min(max(ends[middle - 1], 0), m);
      if (first_slot(middle, edge) <= slot) {
        group = middle, start = edge;
      } else {
        beyond = middle, end = edge;
      }
    }
    const int first = slot_per_row ? slot : start + (slot - first_slot(group, start)) * kTokens;
    const bool starts_tile = u32(first - start) % kTokens == 0;
    return {group < groups ? group : TokenRange::kNoWeights, first,
            starts_tile ? min(end, first + kTokens) : first};
  }
};
