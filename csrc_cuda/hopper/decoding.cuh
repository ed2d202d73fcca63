// The Hopper kernel's Math policy (hopper/math.cuh) for weight-only quantisation: W4A16 and W8A16.
//
// The weights (weights/lines.cuh) are wgmma's rows, which it can take from registers. A warp decodes half a
// line while the tensor cores multiply the half before.
#pragma once
#include "formats/all.cuh"
#include "hopper/math.cuh"
#include "weights/fragments.cuh"
#include "weights/plain.cuh"

template <class Config, class Decoder, class Line = FragmentLine<Decoder>>
using PackedRows = HopperOperand<Config, true, 8, Line::kPieces * Line::kPieceBytes / kWarpRows, false,
                                 kWarpRows, Line::kPieces>;

template <class Config, class Decoder>
struct PackedLayout {
  using Rows = PackedRows<Config, Decoder>;
  using Weights = FragmentWeights<Decoder, Rows::kBoxBytes>;
};

template <class Config, class Decoder>
struct PlainLayout {
  using Weights = PlainWeights<Decoder>;
  using Rows = HopperOperand<Config, true, 1, Weights::kRowBytes>;
};

// Where the decoder does not apply a group's scales, its partial sums are scaled and promoted.
template <class Config, class Layout, class Weights = typename Layout::Weights>
struct DecodingMath {
  using To = typename Weights::Decoder::To;
  static constexpr int kColumns = Config::kColumns, kPieces = Config::kPieces, kRowWarps = 1;
  static constexpr int kBlock = Config::kBlockScales ? kScaleBlock : Weights::kBlock;
  using Rows = typename Layout::Rows;
  using Columns = HopperOperand<Config, false, 2, 2 * kLineBytes>;
  using Accumulators = Accumulator<float>[kColumns / 8];
  static constexpr bool kHasShortcut = Weights::kHasShortcut;
  using Shortcut = DecodingMath<Config, Layout, typename Weights::Shortcut>;

  static INLINE u32 load_usual_flag(const ScaledEpilogue& epilogue) {
    return Weights::load_usual_flag(epilogue.scales.inner_b);
  }

  INLINE DecodingMath(const ScaledEpilogue& epilogue, const WarpTile& tile)
      : weights(epilogue.scales.inner_b, tile) {
    memset(partial, 0, sizeof partial);
  }

  template <class Done>
  INLINE void multiply(Accumulators& acc, const LinePart& at, int line, Done done) {
    weights.read(at.rows, line);
    if constexpr (kBlock == kRunLength) {
      done();
      multiply_runs(acc, at.columns);
    } else if constexpr (kBlock == kDecodedLine && kPieces > 1) {
      multiply_pieces(acc, at, done);
    } else if constexpr (kBlock == kDecodedLine) {
      multiply_halves(partial, at.columns, done, [&] {
        add_piece(acc, kPieces - 1);
        factors[0] = at.row_scale(0), factors[1] = at.row_scale(1);
      });
    } else {
      multiply_halves(acc, at.columns, done, [] {});
    }
  }

  INLINE void finish(Accumulators& acc) {
    if constexpr (kBlock == kDecodedLine) add_piece(acc, kPieces - 1);
    pin(acc);
#pragma unroll
    for (int i = 0; i < kColumns / 2 && Weights::kGain != 1; ++i) acc[i / 4].value[i % 4] *= Weights::kGain;
  }

 private:
  // Beside a shortcut, this way is rare, and must not take its registers.
  static constexpr int kPartialColumns = kHasShortcut ? 16 : kColumns / kPieces;

  static INLINE u64 descriptor(u32 columns, int step) {
    return Columns::descriptor(columns + step / 4 * Columns::kBoxBytes) + step % 4 * Columns::kDescriptorStep;
  }

  INLINE void add_piece(Accumulators& acc, int piece) {
    promote(acc, piece * kPartialColumns / 8, partial, [&](int, int half) { return factors[half]; });
  }

  // Half of a line, from its two decoded runs. Unless it `adds`, the first half starts the sums anew.
  template <class Sums>
  static INLINE void issue_half(Sums& sums, const Runs<2> (&runs)[2], u32 columns, int half, bool adds) {
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i)
      wgmma(To{}, sums, runs[i / 2].of[i % 2], descriptor(columns, 4 * half + i), adds || half || i);
    wgmma_commit();
  }

  // `before` is called once the first half is decoded, and the line before may still be being multiplied.
  template <class Done, class Before>
  INLINE void multiply_halves(Accumulators& sums, u32 columns, Done done, Before before) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Runs<2> runs[] = {weights.run(2 * half), weights.run(2 * half + 1)};
      if (half == 0) before();
      issue_half(sums, runs, columns, half, !kBlock);
      wgmma_wait<1>();
      if (half == 0) done();
    }
  }

  // A tile that is too wide for two sets of accumulators keeps the decoded line for each piece of its
  // columns. The first half is decoded while the line before has its last half multiplied.
  template <class Done>
  INLINE void multiply_pieces(Accumulators& acc, const LinePart& at, Done done) {
    Runs<2> runs[2][2] = {{weights.run(0), weights.run(1)}};
    const auto issue = [&](int piece, int half) {
      issue_half(partial, runs[half], at.columns + piece * kPartialColumns * kLineBytes, half, false);
    };
    // ptxas would wait first, and decode afterwards. But it keeps this load before the wait.
    const u32 decoded = any_bits(runs[0][0]) | any_bits(runs[0][1]);
    const float scales[] = {at.row_scale(0), at.row_scale(1, zero_after(decoded))};
    add_piece(acc, kPieces - 1);
    factors[0] = scales[0], factors[1] = scales[1];
    issue(0, 0);
    done();
    runs[1][0] = weights.run(2), runs[1][1] = weights.run(3);
    issue(0, 1);
#pragma unroll
    for (int piece = 1; piece < kPieces; ++piece) {
      add_piece(acc, piece - 1);
      issue(piece, 0), issue(piece, 1);
    }
    wgmma_wait<1>();
  }

  static INLINE u32 any_bits(const Runs<2>& run) {
    const auto of = [](uint4 step) { return step.x | step.y | step.z | step.w; };
    return of(run.of[0]) | of(run.of[1]);
  }

  INLINE void multiply_runs(Accumulators& acc, u32 columns) {
#pragma unroll
    for (int run = 0; run < kLineRuns; ++run) {
      const Runs<2> steps = weights.run(run);
#pragma unroll
      for (int first = 0; first < kColumns; first += kPartialColumns) {
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 2; ++i)
          wgmma(To{}, partial, steps.of[i], descriptor(columns + first * kLineBytes, 2 * run + i), i);
        wgmma_commit();
        const float of_run[] = {weights.factor(0, run), weights.factor(1, run)};
        promote(acc, first / 8, partial, [&](int, int half) { return of_run[half]; });
      }
    }
  }

  Weights weights;
  Accumulator<float> partial[kPartialColumns / 8];
  float factors[2] = {};
};

// First rounds the bf16 activations, where they lie, to the values of Config::Encoder's format, whose groups
// have 32. Every CTA does that again, so it pays only where K is short. A team must be one warpgroup.
template <class Config, class Layout, class Weights = typename Layout::Weights>
struct QuantizingMath : DecodingMath<Config, Layout, Weights> {
  using Math = DecodingMath<Config, Layout, Weights>;
  using Encoder = typename Config::Encoder;
  using Shortcut = QuantizingMath<Config, Layout, typename Weights::Shortcut>;

  INLINE QuantizingMath(const ScaledEpilogue& epilogue, const WarpTile& tile)
      : Math(epilogue, tile), rule{nullptr, nullptr, nullptr, nullptr, epilogue.scales.rounding_carry} {}

  // The swizzle keeps a group's four vectors together, so a quad has one.
  template <class Done>
  INLINE void multiply(typename Math::Accumulators& acc, const LinePart& at, int line, Done done) {
    constexpr int kStep = kWarpgroupThreads * kVectorBytes, kCount = Math::Columns::kBytes / kStep;
    const u32 own = at.columns + threadIdx.x % kWarpgroupThreads * kVectorBytes;
    uint4 vectors[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) vectors[i] = load_shared(own + i * kStep);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Run<float> run = Matrix::widened<Bf16>(vectors[i]);
      u32 largest = largest_magnitude(run);
      for (int lanes = 1; lanes < 4; lanes *= 2) largest = max(largest, __shfl_xor_sync(~0u, largest, lanes));
      store_shared(own + i * kStep, Encoder({largest}, ElementFormat::kBf16, rule).stored(run));
    }
    fence_for_copy_engine();  // wgmma reads as TMA does
    sync_threads<kWarpgroupThreads>(8 + threadIdx.x / kWarpgroupThreads);
    Math::multiply(acc, at, line, done);
  }

 private:
  Destination rule;
};
