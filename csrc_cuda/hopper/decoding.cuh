// The Hopper kernel's Math policy (hopper/math.cuh) for weight-only quantisation: W4A16 and W8A16.
//
// The weights (weights/lines.cuh) are wgmma's rows, which it can take from registers. A warp decodes half a
// line while the tensor cores multiply the half before.
#pragma once
#include "formats/all.cuh"
#include "hopper/math.cuh"
#include "weights/fragments.cuh"
#include "weights/plain.cuh"

// The values of K that the weights have in a stage. A piece of four-bit codes cannot be halved.
template <class Config, class Decoder>
constexpr int kWeightsLength = Decoder::kBits == 8 ? kDecodedLine / Config::kStagesPerLine : kDecodedLine;

template <class Config, class Decoder>
struct PackedLayout {
  static constexpr int kLength = kWeightsLength<Config, Decoder>;
  using Line = FragmentLine<Decoder, kLength>;
  using Rows = HopperOperand<Config, true, 8, Line::kPieces * Line::kPieceBytes / kWarpRows, false, kWarpRows,
                             Line::kPieces, kLength * Config::kStagesPerLine / kDecodedLine>;
  using Weights = FragmentWeights<Decoder, Rows::kBoxBytes, kLength>;
};

template <class Config, class Decoder>
struct PlainLayout {
  using Weights = PlainWeights<Decoder, kDecodedLine / Config::kStagesPerLine>;
  using Rows = HopperOperand<Config, true, 1, Weights::kRowBytes>;
};

// Where the decoder does not apply a group's scales, its partial sums are scaled and promoted.
template <class Config, class Layout, class Weights = typename Layout::Weights>
struct DecodingMath {
  using To = typename Weights::Decoder::To;
  static constexpr int kColumns = Config::kColumns, kPieces = Config::kPieces, kRowWarps = 1;
  static constexpr int kBlock = Config::kBlockScales ? kScaleBlock : Weights::kBlock;
  using Rows = typename Layout::Rows;
  using Columns = HopperOperand<Config, false, 2, 2 * kDecodedLine / Config::kStagesPerLine>;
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
    multiply_half(acc, at, line, 0, done);
    multiply_half(acc, {at.rows, at.columns + Columns::kBoxBytes}, line, 1, [] {});
  }

  // `at.columns` are this half's, and `done` is called once the half before has been read.
  template <class Done>
  INLINE void multiply_half(Accumulators& acc, const LinePart& at, int line, int half, Done done) {
    if (half == 0 || kHalvesWeights) weights.read(at.rows, line);
    columns[half] = at.columns;
    if constexpr (kBlock == kRunLength) {
      done();
      multiply_runs(acc, half);
    } else if constexpr (kBlock == kDecodedLine && kPieces > 1) {
      half ? finish_pieces(acc) : start_pieces(acc, at);
      done();
    } else {
      decode(half);
      if constexpr (kBlock == kDecodedLine) {
        if (half == 0) add_piece(acc, 0), factors[0] = at.row_scale(0), factors[1] = at.row_scale(1);
        issue_piece(0, half);
      } else {
        issue(acc, 0, half, true);
      }
      wgmma_wait<1>();
      done();
    }
  }

  INLINE void finish(Accumulators& acc) {
    if constexpr (kBlock == kDecodedLine) add_piece(acc, kPieces - 1);
    pin(acc);
#pragma unroll
    for (int i = 0; i < kColumns / 2 && Weights::kGain != 1; ++i) acc[i / 4].value[i % 4] *= Weights::kGain;
  }

 private:
  static constexpr bool kHalvesWeights = kWeightsLength<Config, typename Weights::Decoder> < kDecodedLine;
  // Beside a shortcut, this way is rare, and must not take its registers.
  static constexpr int kPartialColumns = kHasShortcut ? 16 : kColumns / kPieces;

  static constexpr INLINE int run_of(int half, int i) { return kHalvesWeights ? i : 2 * half + i; }

  INLINE u64 descriptor(int half, int first_column, int step) const {
    return Columns::descriptor(columns[half] + first_column * kLineBytes) + step * Columns::kDescriptorStep;
  }

  INLINE void decode(int half) {
#pragma unroll
    for (int i = 0; i < 2; ++i) decoded[half][i] = weights.run(run_of(half, i));
  }

  // Unless it `adds`, the first half starts the sums anew.
  template <class Sums>
  INLINE void issue(Sums& sums, int first_column, int half, bool adds) const {
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i)
      wgmma(To{}, sums, decoded[half][i / 2].of[i % 2], descriptor(half, first_column, i), adds || half || i);
    wgmma_commit();
  }

  INLINE void issue_piece(int piece, int half) { issue(partial, piece * kPartialColumns, half, false); }

  INLINE void add_piece(Accumulators& acc, int piece) {
    promote(acc, piece * kPartialColumns / 8, partial, [&](int, int row) { return factors[row]; });
  }

  // A tile that is too wide for two sets of accumulators keeps the decoded line for each piece of its
  // columns. The first half is decoded while the line before has its last half multiplied.
  INLINE void start_pieces(Accumulators& acc, const LinePart& at) {
    decode(0);
    // ptxas would wait first, and decode afterwards. But it keeps this load before the wait.
    const u32 bits = any_bits(decoded[0][0]) | any_bits(decoded[0][1]);
    const float scales[] = {at.row_scale(0), at.row_scale(1, zero_after(bits))};
    add_piece(acc, kPieces - 1);
    factors[0] = scales[0], factors[1] = scales[1];
    issue_piece(0, 0);
  }

  INLINE void finish_pieces(Accumulators& acc) {
    decode(1);
    issue_piece(0, 1);
#pragma unroll
    for (int piece = 1; piece < kPieces; ++piece) {
      add_piece(acc, piece - 1);
      issue_piece(piece, 0), issue_piece(piece, 1);
    }
    wgmma_wait<1>();
  }

  static INLINE u32 any_bits(const Runs<2>& run) {
    const auto of = [](uint4 step) { return step.x | step.y | step.z | step.w; };
    return of(run.of[0]) | of(run.of[1]);
  }

  INLINE void multiply_runs(Accumulators& acc, int half) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int run = run_of(half, i);
      const Runs<2> steps = weights.run(run);
#pragma unroll
      for (int first = 0; first < kColumns; first += kPartialColumns) {
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < 2; ++step)
          wgmma(To{}, partial, steps.of[step], descriptor(half, first, 2 * i + step), step);
        wgmma_commit();
        const float of_run[] = {weights.factor(0, run), weights.factor(1, run)};
        promote(acc, first / 8, partial, [&](int, int row) { return of_run[row]; });
      }
    }
  }

  Weights weights;
  Runs<2> decoded[2][2];  // by half
  u32 columns[2];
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
