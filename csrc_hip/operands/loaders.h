// How a wave loads kRows rows of an operand, kDepth values of k at a time, into registers. Neighbouring lanes
// take neighbouring pieces of a row, so that whole cache lines go at once.
#pragma once
#include "isa/memory.h"
#include "isa/wave.h"
#include "operands/rows.h"
#include "operands/stored.h"

// Deals pieces of kLaneK values to the lanes, row after row.
template <int kRows, int kDepth, int kLaneK>
struct Pieces {
  static constexpr int kPerRow = kDepth / kLaneK, kLoads = ceil_div(kRows * kPerRow, kWaveSize);

  static INLINE int row(int load) { return (load * kWaveSize + u32(lane_index())) / kPerRow; }
  static INLINE int k() { return u32(lane_index()) % kPerRow * kLaneK; }
  static INLINE bool exists(int load) { return kRows * kPerRow % kWaveSize == 0 || row(load) < kRows; }
};

// Codes, by buffer loads. What lies past an edge is zeros. With kOnce the loads are non-temporal.
template <class Side, int kRows, int kDepth, bool kOnce>
struct CodeLoader {
  static constexpr int kBits = Side::Format::kBits;
  static constexpr int kWords = min(4, kRows * kDepth * kBits / 32 / kWaveSize), kLaneK = 32 * kWords / kBits;
  using Own = Pieces<kRows, kDepth, kLaneK>;

  const u8* base;
  u32 offsets[Own::kLoads];
  Vec<u32, kWords> held[Own::kLoads];

  INLINE CodeLoader(const Stored& from, RowRun rows) {
    const int origin = rows.first / Side::kRowMultiple * Side::kRowMultiple;
    base = from.codes.data + rows.member * from.codes.member_stride + Side::row_offset(from, origin);
#pragma unroll
    for (int i = 0; i < Own::kLoads; ++i) {
      const u32 offset = Side::row_offset(from, rows.row(Own::row(i)) - origin) + Side::k_offset(Own::k());
      offsets[i] = Own::row(i) < rows.count ? offset : Buffer::kOutside;
    }
  }

  // With kWhole, `end` is a multiple of kDepth.
  template <bool kWhole>
  INLINE void load(int k, int end) {
    const Buffer buffer(base + Side::k_offset(k), !kWhole || k < end);
    const u32 past = kWhole || Own::k() < end - k ? 0 : Buffer::kOutside;
#pragma unroll
    for (int i = 0; i < Own::kLoads; ++i) held[i] = buffer.template load<kWords, kOnce>(offsets[i] | past);
  }
};

// The groups of each lane's kLaneK values. Rows past the edge repeat the last. Past K a lane keeps an earlier
// group, which meets only zeros.
template <class Side, int kRows, int kDepth, int kLaneK>
struct GroupLoader {
  static constexpr int kSpan = min(Side::kSpan, kLaneK), kEach = kLaneK / kSpan;
  using Own = Pieces<kRows, kDepth, kLaneK>;

  const Stored& from;
  GroupAddress addresses[Own::kLoads];
  GroupBits held[Own::kLoads][kEach] = {};

  INLINE GroupLoader(const Stored& from, RowRun rows) : from(from) {
#pragma unroll
    for (int i = 0; i < Own::kLoads; ++i) {
      const int index = min(Own::row(i), max(0, min(kRows, rows.count) - 1));
      addresses[i] = Side::locate_group(from, rows.member, rows.row(index), Own::k());
    }
  }

  // `wanted(load)` says whether this lane makes that load.
  template <bool kWhole>
  INLINE void load(int k, int end, auto wanted) {
    if ((kWhole ? 0 : Own::k()) >= end - k) return;
#pragma unroll
    for (int i = 0; i < Own::kLoads; ++i) {
#pragma unroll
      for (int j = 0; wanted(i) && j < kEach; ++j)
        held[i][j] = Side::load_group(from, addresses[i], k + j * kSpan);
    }
  }
};

// For an operand with no scales along K.
struct NoGroups {
  INLINE NoGroups(const Stored&, RowRun) {}
};
