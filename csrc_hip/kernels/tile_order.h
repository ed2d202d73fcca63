// Which tile a workgroup takes next, as a policy. An order has `count()` tiles of kTokens by kRows, and
// `at(index)` gives the place of each. A kernel takes its member and its range of tokens from that place
// alone, so an order may give each member its own tokens.
#pragma once
#include "isa/arch.h"
#include "isa/types.h"

struct TilePlace {
  int member;                  // of the batch
  int first_token, token_end;  // the member's tokens end there, so the tile may reach past it
  int first_row;               // of b
};

// The hardware deals workgroups to the dies in turn. This renumbers `count` of them so that each die has a
// run, and neighbouring tiles share their operands in its L2.
INLINE u32 die_by_die(u32 workgroup, u32 count) {
  const u32 die = workgroup % arch::kDies;
  return die * (count / arch::kDies) + min(die, count % arch::kDies) + workgroup / arch::kDies;
}

// One matrix: band after band of tiles along M, and in each band column after column.
template <int kTokens, int kRows>
struct DenseOrder {
  int m, n;
  u32 band;
  u32 rotation;  // the tile along M at which the first band starts

  INLINE u32 down() const { return (m + kTokens - 1) / kTokens; }
  INLINE u32 across() const { return (n + kRows - 1) / kRows; }
  INLINE u32 count() const { return down() * across(); }

  INLINE TilePlace at(u32 index) const {
    const u32 first = index / across() / band * band, within = index - first * across();
    const u32 height = min(band, down() - first), tile = first + within % height;
    return {0, int((rotation ? (tile + rotation) % down() : tile) * kTokens), m,
            int(within / height * kRows)};
  }
};

// Several matrices of one shape, one after another.
template <int kTokens, int kRows>
struct BatchedOrder {
  DenseOrder<kTokens, kRows> each;
  u32 members;

  INLINE u32 count() const { return members * each.count(); }

  INLINE TilePlace at(u32 index) const {
    TilePlace place = each.at(index % each.count());
    place.member = index / each.count();
    return place;
  }
};
