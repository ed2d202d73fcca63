// The order of tiles in which neighbours share their operands in L2.
#pragma once
#include "isa/arch.h"
#include "isa/types.h"

// The hardware deals workgroups to the dies in turn. This renumbers `count` of them so that each die has a
// run.
INLINE u32 die_by_die(u32 workgroup, u32 count) {
  const u32 die = workgroup % arch::kDies;
  return die * (count / arch::kDies) + min(die, count % arch::kDies) + workgroup / arch::kDies;
}

struct TileIndex {
  u32 down, across;
};

// Band after band of so many tiles along M, and in each band column after column.
INLINE TileIndex in_bands(u32 index, TileIndex tiles, u32 band) {
  const u32 first = index / (tiles.across * band) * band, within = index - first * tiles.across;
  const u32 height = min(band, tiles.down - first);
  return {first + within % height, within / height};
}
