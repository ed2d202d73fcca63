// A quantised operand of the tiled kernel. Each thread loads some vectors a stage ahead, decodes them, and
// writes them to shared memory, where the stage then is a dense operand's. Rows must be whole, aligned
// vectors. It is generic over the format (formats/decoder.cuh).
#pragma once
#include "epilogue/scaled.cuh"
#include "formats/all.cuh"
#include "ptx/accumulator.cuh"
#include "schedule/scheduler.cuh"
#include "tiled/operand_tile.cuh"

template <class Decoder, int kRows, int kDepthBytes, int kThreads>
class DecodedTile : public TileFragments<kRows, kDepthBytes, 2, false> {
  using Layout = SwizzledLines<kRows, kDepthBytes>;
  static constexpr int kDepth = kDepthBytes / 2, kVectors = kDepth / Decoder::kPerVector;
  static constexpr int kRowsPerLoad = kThreads / kVectors, kLoads = (kRows + kRowsPerLoad - 1) / kRowsPerLoad;

 public:
  static constexpr int kCopies = 0;

  INLINE DecodedTile(const Lines& lines, i64 batch_offset, int first_row, int rows, int k_begin, int k_end)
      : lines(lines),
        data(lines.data + batch_offset),
        row(first_row + own_row()),
        rows(min(rows, first_row + kRows)),
        k(k_begin + own_vector() * Decoder::kPerVector),
        k_end(k_end) {}

  // Once the previous kernel has finished.
  INLINE void start(const Scale& inner) { scale = &inner, load(); }

  INLINE void copy(u32, int, int) {}

  INLINE void finish_stage(u32 stage) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int line = own_row() + i * kRowsPerLoad;
      if (line >= kRows) break;
      const Runs<Decoder::kRuns> runs = Decoder::decode(held[i], held_scales[i]);
#pragma unroll
      for (int j = 0; j < Decoder::kRuns; ++j)
        store_shared(stage + Layout::offset(line, own_vector() * Decoder::kRuns + j), runs.of[j]);
    }
    load();
  }

 private:
  static INLINE int own_row() { return threadIdx.x / kVectors; }
  static INLINE int own_vector() { return threadIdx.x % kVectors; }

  INLINE void load() {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int line = row + i * kRowsPerLoad, vector = u32(k) / Decoder::kPerVector;
      const bool inside = line < rows && k < k_end;
      held[i] = inside ? load_global(data + line * lines.stride + vector * kVectorBytes) : uint4{};
      if constexpr (Decoder::kAppliesScales)
        held_scales[i] = inside ? Decoder::load_scales(*scale, line, first_group<Decoder>(vector)) : 0;
    }
    k += kDepth;
  }

  const Lines& lines;
  const Scale* scale;
  const char* data;
  int row, rows, k, k_end;
  uint4 held[kLoads];
  u32 held_scales[kLoads] = {};
};

// The scales that the decoders leave for a lane's partial sums over one stage, which lies within one group.
template <class DecoderA, class DecoderB, int kFragmentsA, int kFragmentsB>
struct StageScales {
  static constexpr int kBlock = DecoderB::kAppliesScales ? 0 : DecoderB::kGroup;  // or 0 if they leave none
  static_assert(!DecoderA::kGroup || DecoderA::kGroup == kBlock, "both operands must have the same groups");

  float a[2 * kFragmentsA], b[2 * kFragmentsB];

  // The spans go from the warp's first row and column to the GEMM's ends.
  template <class Epilogue>
  INLINE StageScales(const Epilogue& epilogue, Span rows, Span columns, int k) {
    if constexpr (kBlock > 0) {
      const Scales& scales = epilogue.scales;
      const int lane = lane_index(), block = u32(k) / kBlock;
#pragma unroll
      for (int i = 0; i < 2 * kFragmentsA; ++i)
        a[i] = DecoderA::factor(
            DecoderA::load_scales(scales.inner_a, min(rows.begin + 8 * i + lane / 4, rows.end - 1), block));
#pragma unroll
      for (int j = 0; j < 2 * kFragmentsB; ++j) {
        const int n = min(columns.begin + j / 2 * 8 + Accumulator<float>::column(lane, j), columns.end - 1);
        b[j] = DecoderB::factor(DecoderB::load_scales(scales.inner_b, n, block));
      }
    }
  }

  using Accumulators = Accumulator<float>[kFragmentsA][kFragmentsB];

  INLINE void promote(Accumulators& acc, const Accumulators& partial) const {
#pragma unroll
    for (int index = 0; index < kFragmentsA * kFragmentsB * 4; ++index) {
      const int i = index / 4 / kFragmentsB, j = index / 4 % kFragmentsB, e = index % 4;
      acc[i][j].value[e] += partial[i][j].value[e] * (a[2 * i + e / 2] * b[2 * j + e % 2]);
    }
  }
};
