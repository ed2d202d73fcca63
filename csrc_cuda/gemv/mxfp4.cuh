// One token in bf16 by MXFP4 weights. Widening every value would take longer than reading it, so they are
// mma's 16 rows, in pieces of 128 values of k: eight steps.
//
// Quad q holds the activations of step q, and gives zeros in the others. So a piece needs only two words of
// them in each lane, and a row's sum is that of all eight columns.
#pragma once
#include "gemv/rows.cuh"
#include "ptx/mma.cuh"

constexpr int kPieceK = 128;
using FromFp4 = FromMxfp4<Bf16>;

// What a lane has of a piece. It stays zero past the end of K.
struct Fp4Piece {
  uint4 codes[2] = {};
  uint2 scales = {}, x = {};

  static INLINE int quad() { return threadIdx.x % kWarpSize / 4; }
  static INLINE int place() { return threadIdx.x % 4; }

  INLINE void load_x(const GemvOperands& operands, int k, int apart) {
    if (k < operands.k)
      x = {load_element<4>(operands.a + 2 * k), load_element<4>(operands.a + 2 * (k + apart))};
  }
};

// In the layout "fragments" of docs/formats.md, each word is a lane's registers for one step.
struct RepackedPiece : Fp4Piece {
  static constexpr int kLineRows = 16, kCodeBytes = 1024, kBytes = kCodeBytes + 64;

  INLINE void load(const GemvOperands& operands, const Scales&, int first_row, int k) {
    if (k >= operands.k) return;
    const char* from = operands.line(u32(first_row) / 16) + u32(k) / kPieceK * kBytes;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      codes[i] = load_once(from + (i * kWarpSize + threadIdx.x % kWarpSize) * kVectorBytes);
    scales = {load_element<4>(from + kCodeBytes + 8 * quad()),
              load_element<4>(from + kCodeBytes + 8 * quad() + 4)};
    load_x(operands, k + 16 * quad() + 2 * place(), 8);
  }

  INLINE bool is_usual(const Scales& all) const { return all.all_usual; }
  INLINE uint2 activations() const { return x; }

  template <bool kUsual>
  INLINE uint4 weights(int step) const {
    const u32 words[] = {codes[step / 4].x, codes[step / 4].y, codes[step / 4].z, codes[step / 4].w};
    const u32 both_rows = permute_bytes(step < 4 ? scales.x : scales.y, 0, step & 2 ? 0x4342 : 0x4140);
    return FromFp4::alternating<kUsual>(words[step % 4], both_rows);
  }
};

// In the plain layout a lane has block `place` of its two rows, and a step takes half of a word of each, in
// the order of `crossed`.
struct PlainPiece : Fp4Piece {
  static constexpr int kLineRows = 1;

  INLINE void load(const GemvOperands& operands, const Scales& all, int first_row, int k) {
    const u32 block = u32(k) / kMxBlock + place();
    if (block * kMxBlock >= operands.k) return;
    const int rows[] = {min(first_row + quad(), operands.n - 1), min(first_row + quad() + 8, operands.n - 1)};
#pragma unroll
    for (int i = 0; i < 2; ++i) codes[i] = load_once(operands.line(rows[i]) + block * kVectorBytes);
    scales = {all.inner_b.byte_at(rows[0], block), all.inner_b.byte_at(rows[1], block)};
    load_x(operands, block * kMxBlock + quad() / 2 * 8 + quad() % 2 * 2, 4);
  }

  INLINE bool is_usual(const Scales&) const { return FromFp4::are_usual(scales.x, scales.y); }
  INLINE uint2 activations() const {
    return {permute_bytes(x.x, x.y, 0x5410), permute_bytes(x.x, x.y, 0x7632)};
  }

  template <bool kUsual>
  INLINE uint4 weights(int step) const {
    const auto row = [&](uint4 v, u32 scale) { return FromFp4::quick_run<kUsual>(v, step / 2, scale); };
    const uint4 upper = row(codes[0], scales.x), lower = row(codes[1], scales.y);
    return step % 2 ? uint4{upper.z, lower.z, upper.w, lower.w} : uint4{upper.x, lower.x, upper.y, lower.y};
  }
};

// In a round, each warp takes kPieces that follow each other.
template <class Piece, int kWarpCount, int kPieces>
struct Fp4Sums {
  static constexpr int kWarps = kWarpCount, kRows = 16, kLineRows = Piece::kLineRows;

  template <bool kUsual>
  static INLINE void add(Accumulator<float>& sums, const Piece& piece) {
    const uint2 x = piece.activations();
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      const bool own = Piece::quad() == step;
      mma(Bf16{}, sums, piece.template weights<kUsual>(step), {own ? x.x : 0, own ? x.y : 0});
    }
  }

  static INLINE void add_up(const GemvOperands& operands, const ScaledEpilogue& epilogue, int first_row,
                            float* of_warp) {
    Accumulator<float> sums = {};
#pragma unroll 1
    for (int k = threadIdx.x / kWarpSize * kPieces * kPieceK; k < operands.k;
         k += kWarps * kPieces * kPieceK) {
      Piece pieces[kPieces];
#pragma unroll
      for (int i = 0; i < kPieces; ++i) pieces[i].load(operands, epilogue.scales, first_row, k + i * kPieceK);
#pragma unroll
      for (const Piece& piece : pieces)
        piece.is_usual(epilogue.scales) ? add<true>(sums, piece) : add<false>(sums, piece);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = sum_over_lanes(sums.value[2 * half] + sums.value[2 * half + 1], 3);
      if (Piece::place() == 0) of_warp[Piece::quad() + 8 * half] = sum;
    }
  }
};
