// Which tile a workgroup takes, so that those which share an L2 share their operands.
#pragma once
#include "formats.h"

// The hardware deals workgroups to the dies in turn.
#if defined(__gfx942__) || defined(__gfx950__)
constexpr u32 kDies = 8;
#else
constexpr u32 kDies = 1;
#endif

// Renumbers `count` workgroups so that each die has a run of them.
INLINE u32 die_by_die(u32 workgroup, u32 count) {
  const u32 die = workgroup % kDies;
  return die * (count / kDies) + min(die, count % kDies) + workgroup / kDies;
}

struct TilePlace {
  int down, across;
};

// Band after band, and in each column after column.
INLINE TilePlace tile_at(u32 index, u32 tiles_down, u32 tiles_across, u32 band = 8) {
  const u32 first = index / tiles_across / band * band, within = index - first * tiles_across;
  const u32 height = min(band, tiles_down - first);
  return {int(first + within % height), int(within / height)};
}
