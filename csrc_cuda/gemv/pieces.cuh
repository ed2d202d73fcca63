// One token by four-bit weights (W4A16), on the tensor cores: widening every value to fp32 would take longer
// than reading it. A warp takes a piece at a time: 16 rows, which are mma's A, by 128 values of K, which are
// eight steps.
//
// Quad q holds the activations of step q, and gives zeros in the others. So a piece needs only two words of
// them in each lane, and a row's sum is that of all eight columns.
#pragma once
#include "epilogue/scaled.cuh"
#include "gemv/operands.cuh"
#include "ptx/mma.cuh"
#include "ptx/sync.cuh"

constexpr int kPieceRows = 16, kPieceK = 128;

// What a lane has of a piece. It stays zero past the end of K.
struct PieceRegisters {
  uint4 codes[2] = {};
  uint2 scales = {}, x = {};

  static INLINE int lane() { return threadIdx.x % kWarpSize; }
  static INLINE int quad() { return lane() / 4; }
  static INLINE int place() { return threadIdx.x % 4; }

  INLINE void load_x(const GemvOperands& operands, int k, int apart) {
    if (k < operands.k)
      x = {load_element<4>(operands.a + 2 * k), load_element<4>(operands.a + 2 * (k + apart))};
  }
};

// From a packing in which each word is a lane's registers for one step, and the scales follow the codes.
template <class Packing>
struct PackedPiece : PieceRegisters {
  using To = typename Packing::Decoder::To;
  static constexpr int kLineRows = Packing::kRows;
  static_assert(Packing::kRows == kPieceRows && Packing::kDepth == kPieceK, "the packing has other pieces");

  static INLINE void prefetch_usual_flag(const Scale& flags) {
    if (flags.data) prefetch_to_l2(flags.data);
  }
  static INLINE u32 load_usual_flag(const Scale& flags) { return Packing::load_usual_flag(flags); }

  INLINE void load(const GemvOperands& operands, const Scale&, int first_row, int k) {
    if (k >= operands.k) return;
    const char* from = operands.line(u32(first_row) / kLineRows) + u32(k) / kPieceK * Packing::kBytes;
#pragma unroll
    for (int i = 0; i < 2; ++i) codes[i] = load_once(from + Packing::codes_offset(lane(), i));
    from += Packing::scales_offset(lane());
    scales = {load_element<4>(from), load_element<4>(from + 4)};
    load_x(operands, k + 16 * quad() + 2 * place(), 8);
  }

  // The vote tells the compiler that the warp stays together. Tied to the piece's own loads, the test cannot
  // be moved before them, where they would have to wait for the flag.
  INLINE bool is_usual(u32 flag) const { return __all_sync(~0u, flag | zero_after(scales.x)); }
  INLINE uint2 activations() const { return x; }

  template <bool kUsual>
  INLINE uint4 weights(int step) const {
    return Packing::template decode<kUsual>(codes[step / 4], scales, step);
  }
};

// From plain rows. A lane has vector `place` of its two rows, and a step takes half of a crossed run of each.
template <class Decoder>
struct PlainPiece : PieceRegisters {
  using To = typename Decoder::To;
  static constexpr int kLineRows = 1;
  static_assert(4 * Decoder::kPerVector == kPieceK && Decoder::kCrossed && Decoder::kAppliesScales,
                "for four-bit formats");

  static INLINE void prefetch_usual_flag(const Scale&) {}
  static INLINE u32 load_usual_flag(const Scale&) { return 0; }

  INLINE void load(const GemvOperands& operands, const Scale& scale, int first_row, int k) {
    const u32 vector = u32(k) / Decoder::kPerVector + place(), group = first_group<Decoder>(vector);
    if (vector * Decoder::kPerVector >= operands.k) return;
    const int rows[] = {min(first_row + quad(), operands.n - 1), min(first_row + quad() + 8, operands.n - 1)};
#pragma unroll
    for (int i = 0; i < 2; ++i) codes[i] = load_once(operands.line(rows[i]) + vector * kVectorBytes);
    scales = {Decoder::load_scales(scale, rows[0], group), Decoder::load_scales(scale, rows[1], group)};
    load_x(operands, vector * Decoder::kPerVector + quad() / 2 * 8 + quad() % 2 * 2, 4);
  }

  INLINE bool is_usual(u32 /*flag*/) const { return Decoder::are_usual(scales.x, scales.y); }
  INLINE uint2 activations() const {
    return {permute_bytes(x.x, x.y, 0x5410), permute_bytes(x.x, x.y, 0x7632)};
  }

  template <bool kUsual>
  INLINE uint4 weights(int step) const {
    const uint4 upper = Decoder::template quick_run<kUsual>(codes[0], step / 2, scales.x);
    const uint4 lower = Decoder::template quick_run<kUsual>(codes[1], step / 2, scales.y);
    return step % 2 ? uint4{upper.z, lower.z, upper.w, lower.w} : uint4{upper.x, lower.x, upper.y, lower.y};
  }
};

// In a round, each warp takes kLoads pieces that follow each other.
template <class Config, class Piece>
struct PieceSums {
  static constexpr int kWarps = Config::kWarps, kPieces = Config::kLoads, kLineRows = Piece::kLineRows;
  static_assert(Config::kRows == kPieceRows, "a block's rows are one piece's");

  static INLINE void prefetch(const ScaledEpilogue& epilogue) {
    Piece::prefetch_usual_flag(epilogue.scales.inner_b);
  }

  template <bool kUsual>
  static INLINE void add(Accumulator<float>& sums, const Piece& piece) {
    const uint2 x = piece.activations();
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      const bool own = Piece::quad() == step;
      mma(typename Piece::To{}, sums, piece.template weights<kUsual>(step), {own ? x.x : 0, own ? x.y : 0});
    }
  }

  static INLINE void add_up(const GemvOperands& operands, const ScaledEpilogue& epilogue, int first_row,
                            float* of_warp) {
    const Scale& scale = epilogue.scales.inner_b;
    const u32 usual_flag = Piece::load_usual_flag(scale);
    Accumulator<float> sums = {};
#pragma unroll 1
    for (int k = threadIdx.x / kWarpSize * kPieces * kPieceK; k < operands.k;
         k += kWarps * kPieces * kPieceK) {
      Piece pieces[kPieces];
#pragma unroll
      for (int i = 0; i < kPieces; ++i) pieces[i].load(operands, scale, first_row, k + i * kPieceK);
#pragma unroll
      for (const Piece& piece : pieces)
        piece.is_usual(usual_flag) ? add<true>(sums, piece) : add<false>(sums, piece);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = sum_over_lanes(sums.value[2 * half] + sums.value[2 * half + 1], 3);
      if (Piece::place() == 0) of_warp[Piece::quad() + 8 * half] = sum;
    }
  }
};
