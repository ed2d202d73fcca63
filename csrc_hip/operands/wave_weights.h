// The decode kernel's weights: two tiles of rows, which a wave loads in whole cache lines, and brings into
// the matrix instruction's order through its own corner of LDS, as they are stored. No barrier is needed.
#pragma once
#include "operands/loaders.h"
#include "operands/product.h"

constexpr int kRowTiles = 2, kRows = kRowTiles * kTileSize;

class WaveWeights {
  using Format = B::Format;
  using Loader = CodeLoader<B, kTileSize, kDepth, true>;
  using Groups = Conditional<!B::kSpan, NoGroups, GroupLoader<B, kTileSize, kDepth, kSpanOf<B>>>;
  static constexpr int kGroups = kDepth / kSpanOf<B>, kLineVectors = kDepth / Loader::kLaneK;
  // In AITER's layout, one word for each lane holds the scales of 32 rows and 256 values of k.
  static constexpr bool kScalesInWords =
      B::kShuffled && B::kSpan && kSumsPerResult == 1 && kGroups == 8 && kWaveSize == 64;
  static_assert(Loader::kWords == 4, "weights go in 16-byte loads");

 public:
  struct Corner {
    Vector lines[kRows][kLineVectors + 1];  // the padding spreads a column over the banks
    alignas(RowScales) u32 scales[B::kSpan ? kGroups : 0][kRows];
    float zeros[kDecodesGroup<B> && Format::kDecodesZero ? kGroups : 0][kRows];
  };

  INLINE WaveWeights(Corner& corner, const Stored& from, WeightRows<kRows> rows)
      : corner(corner),
        from(from),
        rows(rows),
        codes{{from, rows.run_from(0)}, {from, rows.run_from(kTileSize)}},
        groups{{from, rows.run_from(0)}, {from, rows.run_from(kTileSize)}} {}

  // Starts on the next turn.
  template <bool kWhole>
  INLINE void load(int k, int end) {
    if constexpr (kScalesInWords) {
      const i64 offset = rows.member * from.scales.member_stride + B::scale_row_offset(from, rows.first);
      scale_word = Buffer(from.scales.data + offset + B::scale_k_offset(from, k), k < end)
                       .load<1>(4 * lane_index())[0];
    } else if constexpr (B::kSpan) {
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) load_groups<kWhole>(groups[tile], tile, k, end);
    }
    for (Loader& each : codes) each.load<kWhole>(k, end);
  }

  // Makes the turn that was loaded from `k` the current one.
  INLINE void commit(int k, int end) {
    sync_wave();  // the turn before has been read
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < Loader::Own::kLoads; ++i)
        corner.lines[tile * kTileSize + Loader::Own::row(i)][Loader::Own::k() / Loader::kLaneK] =
            codes[tile].held[i];
      commit_groups(groups[tile], tile, end - k);
    }
    sync_wave();
  }

  INLINE Fragment read(int tile, int step) const {
    const int row = tile * kTileSize + Matrices::row();
    Fragment fragment;
#pragma unroll
    for (int i = 0; i < Matrices::kLaneVectors; ++i) {
      const int vector = Matrices::vector(step, i), index = vector * Matrices::kVectorK / kSpanOf<B>;
      Group group = {};
      if constexpr (kInstructionScales) fragment.scale = corner.scales[index][row];
      if constexpr (Format::kDecodesScale) group.scale = bit_cast<float>(corner.scales[index][row]);
      if constexpr (kDecodesGroup<B> && Format::kDecodesZero) group.zero = corner.zeros[index][row];
      const auto* line = reinterpret_cast<const Codes<Format, Operand>*>(corner.lines[row]);
      fragment.vectors[i] = Format::decode<Operand>(line[vector], group);
    }
    return fragment;
  }

  INLINE auto scales(int tile, int k) const {
    if constexpr (kScalesSums<B>) {
      const u32* own = &corner.scales[k / kSpanOf<B>][tile * kTileSize + Matrices::first_row_of_sums()];
      return *reinterpret_cast<const RowScales*>(own);
    } else {
      return 1.f;
    }
  }

  INLINE void show(TinyValues& tiny) const {
    if constexpr (kMayBeTiny<B>) {
      for (const Loader& each : codes) {
        for (const auto values : each.held) tiny.look_at(values);
      }
    }
  }

 private:
  // An integer format's groups may be longer than its spans. Then one lane loads for its neighbours.
  static constexpr bool kSharesGroups = B::kSpan && Format::kDecodesZero && kGroups > 1;

  INLINE int first_lane_of_group() const {
    if (!kSharesGroups) return lane_index();
    const int lanes = (1 << min(from.k_shift, __builtin_ctz(kDepth))) / kSpanOf<B>;
    return lane_index() & -lanes;
  }

  // So that each is read once.
  template <bool kWhole, class Loaded>
  INLINE void load_groups(Loaded& into, int tile, int k, int end) const {
    using Own = typename Loaded::Own;
    into.template load<kWhole>(k, end, [&](int i) {
      return lane_index() == first_lane_of_group() && Own::exists(i) &&
             rows.has(tile * kTileSize + Own::row(i));
    });
  }

  INLINE void commit_group(int index, int row, GroupBits bits) {
    corner.scales[index][row] = kept_scale<B>(bits, from);
    if constexpr (kDecodesGroup<B> && Format::kDecodesZero)
      corner.zeros[index][row] = Format::group(bits, from.scale_type).zero;
  }

  template <class Loaded>
  INLINE void commit_groups(const Loaded& loaded, int tile, int left) {
    if constexpr (kScalesInWords) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int index = 4 * half + lane_index() / kTileSize;
        const u8 scale = scale_word >> 8 * (2 * half + tile);  // the padding may hold anything
        commit_group(index, tile * kTileSize + Matrices::token(), {index * B::kSpan < left ? scale : 0u});
      }
    } else if constexpr (B::kSpan) {
      using Own = typename Loaded::Own;
#pragma unroll
      for (int i = 0; i < Own::kLoads; ++i) {
        const GroupBits bits = kSharesGroups
                                   ? GroupBits{from_lane(first_lane_of_group(), loaded.held[i][0].scale),
                                               from_lane(first_lane_of_group(), loaded.held[i][0].zero)}
                                   : loaded.held[i][0];
        if (Own::exists(i)) commit_group(Own::k() / kSpanOf<B>, tile * kTileSize + Own::row(i), bits);
      }
    }
  }

  Corner& corner;
  const Stored& from;
  WeightRows<kRows> rows;
  Loader codes[kRowTiles];
  Groups groups[kRowTiles];
  u32 scale_word;
};
