// The tiled kernel's operand in any format, where its rows are contiguous and aligned. Each wave loads its
// share of the rows into registers, and decodes them on their way to LDS: once for the whole workgroup.
#pragma once
#include "operands/loaders.h"
#include "operands/stage.h"

// With kWhole, K is a multiple of kDepth.
template <class Side, int kRows, int kWaves, bool kIsWeights, bool kWhole>
class AlignedOperand {
  using Format = typename Side::Format;
  static constexpr int kWaveRows = kRows / kWaves;
  using Loader = CodeLoader<Side, kWaveRows, kDepth, false>;
  // A lane that decodes with a group loads its own. Otherwise the wave loads each scale once.
  static constexpr int kGroupK = kDecodesGroup<Side> ? Loader::kLaneK : kSpanOf<Side>;
  using Groups = Conditional<!Side::kSpan, NoGroups, GroupLoader<Side, kWaveRows, kDepth, kGroupK>>;

 public:
  using Argument = Stored;
  using Lds = Stage<Side, kRows, kIsWeights>;

  INLINE AlignedOperand(Lds& stage, const Stored& from, const auto& rows, int /*k_begin*/, int /*wave_row*/)
      : stage(stage),
        from(from),
        first_row(wave_index() * kWaveRows),
        codes(from, rows.run_from(first_row)),
        groups{from, rows.run_from(first_row)} {}

  INLINE void load(int k, int end) {
    if constexpr (Side::kSpan) groups.template load<kWhole>(k, end, [](int) { return true; });
    codes.template load<kWhole>(k, end);
  }

  INLINE void commit(int /*k*/, int /*end*/) {
    using Own = typename Loader::Own;
    using Piece = Codes<Format, Operand>;
    constexpr int kVectors = Loader::kLaneK / Matrices::kVectorK;
    struct Pieces {
      Piece of[kVectors];
    };
#pragma unroll
    for (int i = 0; i < Own::kLoads; ++i) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        Group group = {};
        if constexpr (kDecodesGroup<Side>)
          group = Format::group(groups.held[i][v * Matrices::kVectorK / Groups::kSpan], from.scale_type);
        stage.vectors[Lds::place(first_row + Own::row(i), Own::k() / Matrices::kVectorK + v)] =
            Format::template decode<Operand>(bit_cast<Pieces>(codes.held[i]).of[v], group);
      }
    }
    if constexpr (Lds::kKeepsScales) {
      using Scales = typename Groups::Own;
#pragma unroll
      for (int i = 0; i < Scales::kLoads; ++i) {
        if (Scales::exists(i) && Scales::k() % kSpanOf<Side> == 0)
          stage.scales[Scales::k() / kSpanOf<Side>][first_row + Scales::row(i)] =
              kept_scale<Side>(groups.held[i][0], from);
      }
    }
  }

  INLINE Fragment read(int wave_row, int tile, int step) const {
    return stage.read(wave_row + tile * kTileSize, step);
  }

  Lds& stage;

 private:
  const Stored& from;
  int first_row;
  Loader codes;
  Groups groups;
};
