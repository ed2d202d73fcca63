// A line (gemv/lines.cuh) of plain FP8 weights, by 16-bit activations that are to be quantised with a scale
// for each line. A warp holds just those, so it quantises them itself: for so few tokens that is quicker than
// a launch.
//
// A lane has vectors `place` and `place` + 4 of its two rows, and a step takes one word of each row.
#pragma once
#include "formats/encoder.cuh"
#include "gemv/lines.cuh"
#include "quantize/team.cuh"

template <class Policy, class Input, class Encoder>
struct QuantizingLine : UnpackedLine {
  using Decoder = Policy;
  static_assert(Decoder::kBits == 8 && Decoder::kGroup == kDecodedLine, "see above");

  uint4 codes[2][2] = {};
  GroupScales scales[2] = {};
  uint2 x = {};

  template <class Epilogue>
  INLINE void load(const GemvOperands& operands, const Epilogue& epilogue, int token, int first_row, int k) {
    if (k >= operands.k) return;
    const int quad = quad_index();
    const auto start = [&](int vector) { return k + (4 * vector + lane_index() % 4) * kVectorBytes; };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = operands.weight_row(epilogue, first_row + quad + 8 * half);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (start(i) < operands.k) codes[half][i] = load_once(operands.line(row) + start(i));
      }
      scales[half] = Decoder::load_scales(epilogue.scales.inner_b, row, u32(k) / kDecodedLine);
    }
    x = load_activations(operands, token, start(quad / 4) + quad % 4 * 4, 2);
  }

  INLINE bool is_usual(u32 /*flag*/) const { return false; }
  INLINE float factor(int half, int /*group*/) const { return Decoder::factor(scales[half].scale); }

  INLINE LineActivations activations() const {
    const uint4 floats = {x.x, x.y, 0, 0};
    const Encoder encoder({__reduce_max_sync(~0u, largest_of_vector<Input>(floats))}, kHalfFormat<Input>,
                          Destination{});
    const uint4 widened =
        Decoder::decode({u32(encoder.stored(Matrix::widened<Input>(floats))), 0, 0, 0}).of[0];
    return {{widened.x, widened.y}, encoder.scale};
  }

  template <bool kUsual>
  INLINE uint4 weights(int step) const {
    const uint4 upper = Decoder::decode(codes[0][step / 4]).of[step / 2 % 2];
    const uint4 lower = Decoder::decode(codes[1][step / 4]).of[step / 2 % 2];
    return step_of(upper, lower, step);
  }
};
