// A quantised operand of the tiled kernel. Each thread loads some vectors a stage ahead, decodes them, and
// writes them to shared memory, where the stage then is a dense operand's. Rows must be whole, aligned
// vectors.
#pragma once
#include "formats/decoders.cuh"
#include "formats/scales.cuh"
#include "ptx/accumulator.cuh"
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

  // Once the previous kernel has finished. Only MXFP4 looks at the scale.
  INLINE void start(const Scale& inner) { scale = &inner, load(); }

  INLINE void copy(u32, int, int) {}

  INLINE void finish_stage(u32 stage) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int line = own_row() + i * kRowsPerLoad;
      if (line >= kRows) break;
      Runs<Decoder::kRuns> runs;
      if constexpr (Decoder::kIsMx) {
        runs = Decoder::decode(held[i], held_scales[i]);
      } else {
        runs = Decoder::decode(held[i]);
      }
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
      if constexpr (Decoder::kIsMx) {
        if (Decoder::kAppliesScale) held_scales[i] = inside ? scale->byte_at(line, vector) : 0;
      }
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

// The scales of a lane's sums over one stage, which lies within one block of kBlock values of k.
template <int kBlock, int kFragmentsA, int kFragmentsB>
struct StageScales {
  float a[2 * kFragmentsA], b[2 * kFragmentsB];

  // From the warp's first row and column.
  template <class Arguments>
  INLINE StageScales(const Arguments& arguments, int row, int column, int k) {
    if constexpr (kBlock > 0) {
      const Scales& scales = arguments.epilogue.scales;
      const int lane = lane_index(), block = u32(k) / kBlock;
#pragma unroll
      for (int i = 0; i < 2 * kFragmentsA; ++i)
        a[i] = scales.inner_a.at(min(row + 8 * i + lane / 4, arguments.m - 1), block);
#pragma unroll
      for (int j = 0; j < 2 * kFragmentsB; ++j) {
        const int n = min(column + j / 2 * 8 + Accumulator<float>::column(lane, j), arguments.n - 1);
        b[j] = kBlock == kMxBlock ? E8m0::to_float(scales.inner_b.byte_at(n, block))
                                  : scales.inner_b.at(n, block);
      }
    }
  }

  using Sums = Accumulator<float>[kFragmentsA][kFragmentsB];

  INLINE void promote(Sums& sums, const Sums& partial) const {
#pragma unroll
    for (int index = 0; index < kFragmentsA * kFragmentsB * 4; ++index) {
      const int i = index / 4 / kFragmentsB, j = index / 4 % kFragmentsB, e = index % 4;
      sums[i][j].value[e] += partial[i][j].value[e] * (a[2 * i + e / 2] * b[2 * j + e % 2]);
    }
  }
};
