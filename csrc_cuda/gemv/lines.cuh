// One token by quantised weights, on the tensor cores: widening every four-bit value to fp32 would take
// longer than reading it. A warp takes a line at a time: 16 rows, which are mma's A, by 128 values of K,
// which are eight steps.
//
// Quad q holds the activations of step q, and gives zeros in the others. So a line needs only two words of
// them in each lane, and a row's sum is that of all eight columns.
#pragma once
#include "epilogue/scaled.cuh"
#include "gemv/operands.cuh"
#include "ptx/mma.cuh"
#include "weights/fragments.cuh"

// Zero past the end of K.
INLINE uint2 load_activations(const GemvOperands& operands, int token, int k, int apart) {
  if (k >= operands.k) return {};
  const char* const from = operands.token(token) + 2 * k;
  return {load_element<4>(from), load_element<4>(from + 2 * apart)};
}

// A lane's activations for a line, and what the line's sums must be multiplied by.
struct LineActivations {
  uint2 pairs;
  float scale = 1;
};

// A lane's part of a line in the packing "fragments".
template <class Policy>
struct PackedLine {
  using Decoder = Policy;
  using Line = FragmentLine<Decoder>;
  static constexpr int kLineRows = kWarpRows;

  Line line = {};
  uint2 x = {};

  static INLINE void prefetch_usual_flag(const Scale& flags) {
    if (Decoder::kHasShortcut && flags.data) prefetch_to_l2(flags.data);
  }
  static INLINE u32 load_usual_flag(const Scale& flags) { return Line::load_usual_flag(flags); }

  template <class Epilogue>
  INLINE void load(const GemvOperands& operands, const Epilogue& epilogue, int token, int first_row, int k) {
    if (k >= operands.k) return;
    line.load(operands.line(u32(epilogue.weight_row(first_row)) / kLineRows), u32(k) / kDecodedLine);
    x = load_activations(operands, token, k + 16 * quad_index() + 2 * (lane_index() % 4), 8);
  }

  // The vote tells the compiler that the warp stays together. Tied to the line's own loads, the test cannot
  // be moved before them, where they would have to wait for the flag.
  INLINE bool is_usual(u32 flag) const {
    return Decoder::kHasShortcut && __all_sync(~0u, flag | zero_after(line.scales[0].of[0]));
  }
  INLINE LineActivations activations() const { return {x}; }
  INLINE float factor(int half, int group) const { return line.factor(half, group); }

  template <bool kUsual>
  INLINE uint4 weights(int step) const {
    return line.template step<kUsual>(step);
  }
};

// What lines of plain rows share. They have no packing's flag, and a lane decodes a run of each of its two
// rows.
struct UnpackedLine {
  static constexpr int kLineRows = 1;

  static INLINE void prefetch_usual_flag(const Scale&) {}
  static INLINE u32 load_usual_flag(const Scale&) { return 0; }

  // An even step takes the first half of those runs, and an odd one the second.
  static INLINE uint4 step_of(uint4 upper, uint4 lower, int step) {
    return step % 2 ? uint4{upper.z, lower.z, upper.w, lower.w} : uint4{upper.x, lower.x, upper.y, lower.y};
  }
};

// From plain rows. A lane has vector `place` of its two rows, and a step takes half of a crossed run of each.
template <class Policy>
struct PlainLine : UnpackedLine {
  using Decoder = Policy;
  static_assert(Decoder::kCrossed && Decoder::kAppliesScales, "for four-bit formats");

  uint4 codes[2] = {};
  GroupScales scales[2] = {};
  uint2 x = {};

  template <class Epilogue>
  INLINE void load(const GemvOperands& operands, const Epilogue& epilogue, int token, int first_row, int k) {
    const int quad = quad_index();
    const u32 vector = u32(k) / Decoder::kPerVector + lane_index() % 4, group = first_group<Decoder>(vector);
    if (vector * Decoder::kPerVector >= operands.k) return;
    const int rows[] = {operands.weight_row(epilogue, first_row + quad),
                        operands.weight_row(epilogue, first_row + quad + 8)};
#pragma unroll
    for (int i = 0; i < 2; ++i) codes[i] = load_once(operands.line(rows[i]) + vector * kVectorBytes);
#pragma unroll
    for (int i = 0; i < 2; ++i) scales[i] = Decoder::load_scales(epilogue.scales.inner_b, rows[i], group);
    x = load_activations(operands, token, vector * Decoder::kPerVector + quad / 2 * 8 + quad % 2 * 2, 4);
  }

  INLINE bool is_usual(u32 /*flag*/) const { return Decoder::are_usual(scales); }
  INLINE LineActivations activations() const {
    return {{permute_bytes(x.x, x.y, 0x5410), permute_bytes(x.x, x.y, 0x7632)}};
  }

  template <bool kUsual>
  INLINE uint4 weights(int step) const {
    const uint4 upper = Decoder::template quick_run<kUsual>(codes[0], step / 2, scales[0]);
    const uint4 lower = Decoder::template quick_run<kUsual>(codes[1], step / 2, scales[1]);
    return step_of(upper, lower, step);
  }
};

// In a round, each warp takes kLoads lines that follow each other. A packing keeps the two sides of a gated
// GEMM apart, so there each has its own warps.
template <class Config, class Line>
struct LineSums {
  using Decoder = typename Line::Decoder;
  static constexpr int kParts = Config::kParts, kLines = Config::kLoads, kLineRows = Line::kLineRows;
  static constexpr int kSides = Config::kRows / kWarpRows;

  static INLINE void prefetch(const ScaledEpilogue& epilogue) {
    Line::prefetch_usual_flag(epilogue.scales.inner_b);
  }

  template <bool kUsual>
  static INLINE void add(Accumulator<float>& sums, const Line& line) {
    constexpr bool kPromotes = !kUsual && !Decoder::kAppliesScales;
    constexpr int kGroupSteps = Decoder::kGroup / 16;
    const auto [x, scale] = line.activations();
    Accumulator<float> partial = {};
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      const bool own = quad_index() == step;
      mma(typename Decoder::To{}, kPromotes ? partial : sums, line.template weights<kUsual>(step),
          {own ? x.x : 0, own ? x.y : 0});
      if constexpr (kPromotes) {
        if ((step + 1) % kGroupSteps) continue;
#pragma unroll
        for (int e = 0; e < 4; ++e)
          sums.value[e] += partial.value[e] * (scale * line.factor(e / 2, step / kGroupSteps));
        partial = {};
      }
    }
  }

  template <class Epilogue>
  static INLINE void add_up(const GemvOperands& operands, const Epilogue& epilogue, int token, int first_row,
                            float* of_warp) {
    const u32 usual_flag = Line::load_usual_flag(epilogue.scales.inner_b);
    const int warp = threadIdx.x / kWarpSize, side = warp / kParts % kSides;
    Accumulator<float> sums = {};
#pragma unroll 1
    for (int k = warp % kParts * kLines * kDecodedLine; k < operands.k; k += kParts * kLines * kDecodedLine) {
      Line lines[kLines];
#pragma unroll
      for (int i = 0; i < kLines; ++i)
        lines[i].load(operands, epilogue, token, first_row + side, k + i * kDecodedLine);
#pragma unroll
      for (const Line& line : lines)
        line.is_usual(usual_flag) ? add<true>(sums, line) : add<false>(sums, line);
    }
    const float gain = usual_flag ? Decoder::kShortcutGain : 1;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = sum_over_lanes(sums.value[2 * half] + sums.value[2 * half + 1], 3);
      if (lane_index() % 4 == 0) of_warp[(quad_index() + 8 * half) * kSides + side] = sum * gain;
    }
  }
};
