// The tiled kernel's operand with any strides and alignment, in a format that the matrix instructions take. A
// fused operand is a Function of several such tensors.
//
// Whole stages of aligned, contiguous rows or columns are loaded ahead, in vectors; for columns a thread
// takes a run of kLoads values of k and transposes them. Rows past the edge repeat earlier ones. Anything
// else is gathered element by element when it is needed, with zeros past K.
#pragma once
#include "epilogue/matrix.h"
#include "operands/rows.h"
#include "operands/stage.h"

template <class Side, int kRows, int kThreads, bool kIsWeights, class Function, class Rows>
class StridedOperand {
  using Format = typename Side::Format;
  using Element = typename Format::Bits;
  static constexpr int kTensors = Function::kIsGiven ? Function::kTensors : 1;
  static constexpr int kBytes = sizeof(Element), kPerLoad = sizeof(Vector) / kBytes;
  static constexpr int kLoads = kRows * kStageVectors / kThreads, kRuns = kDepth / kLoads;
  enum Way { kByRows, kByColumns, kGathered };

 public:
  using Argument = Matrix[kTensors];
  using Lds = Stage<Side, kRows, kIsWeights>;

  INLINE StridedOperand(Lds& stage, const Argument& tensors, const Rows& rows, int k_begin, int /*wave_row*/)
      : stage(stage), tensors(tensors), rows(rows), way(way_to_load()) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int row =
          way == kByRows ? rows.row(own_row(i)) : min(rows.first + own_rows(), rows.end - kPerLoad);
      const int k = way == kByRows ? own_vector() * kPerLoad : own_run() + i;
#pragma unroll
      for (int t = 0; t < kTensors; ++t) next[i][t] = at(t, row, k_begin + k);
    }
    step = kDepth * (Function::kIsGiven ? 1 : tensors[0].column_stride);
  }

  INLINE void load(int k, int end) {
    if (is_gathered(k, end)) return;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
#pragma unroll
      for (int t = 0; t < kTensors; ++t)
        held[i][t] = *reinterpret_cast<const Vector*>(next[i][t]), next[i][t] += step;
    }
  }

  INLINE void commit(int k, int end) {
    if (is_gathered(k, end)) return gather(k, end);
    if (way == kByColumns) return transpose();
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      Vector values = held[i][0];
      if constexpr (Function::kIsGiven) {
        Vec<Element, kPerLoad> computed;
#pragma unroll
        for (int e = 0; e < kPerLoad; ++e) computed[e] = value([&](int t) { return element(held[i][t], e); });
        values = Vector(computed);
      }
      stage.vectors[Lds::place(own_row(i), own_vector())] = values;
    }
  }

  // Only here is a vector sure to lie along K, as a change of FP8's dialect needs it to.
  INLINE Fragment read(int wave_row, int tile, int step) const {
    Fragment fragment = stage.read(wave_row + tile * kTileSize, step);
    for (Vector& each : fragment.vectors) each = Format::template decode<Operand>(each, {});
    return fragment;
  }

  Lds& stage;

 private:
  static INLINE int own_row(int load) { return (load * kThreads + threadIdx.x) / kStageVectors; }
  static INLINE int own_vector() { return threadIdx.x % kStageVectors; }
  static INLINE int own_rows() { return threadIdx.x / kRuns * kPerLoad; }
  static INLINE int own_run() { return threadIdx.x % kRuns * kLoads; }

  static INLINE Element element(Vector vector, int index) {
    return vector[index * kBytes / 4] >> index * kBytes % 4 * 8;
  }

  INLINE Element* staged(u32 row, u32 k) const {
    return reinterpret_cast<Element*>(stage.vectors + Lds::place(row, k / kPerLoad)) + k % kPerLoad;
  }

  INLINE Way way_to_load() const {
    bool by_rows = true;
    const auto is_aligned = [&](int t, i64 stride) {
      return (u64(at(t, 0, 0)) | stride * kBytes) % sizeof(Vector) == 0;
    };
#pragma unroll
    for (int t = 0; t < kTensors; ++t)
      by_rows &= tensors[t].column_stride == 1 && is_aligned(t, tensors[t].row_stride);
    const bool are_neighbours = __is_same(Rows, TileRows<>) && rows.first % kPerLoad == 0 &&
                                (rows.first + kRows <= rows.end || rows.end % kPerLoad == 0);
    const bool by_columns = !Function::kIsGiven && are_neighbours && tensors[0].row_stride == 1 &&
                            is_aligned(0, tensors[0].column_stride);
    return by_rows ? kByRows : by_columns ? kByColumns : kGathered;
  }

  INLINE bool is_gathered(int k, int end) const { return way == kGathered || k + kDepth > end; }

  INLINE void transpose() {
    constexpr int kBits = Format::kBits;
    using Run = unsigned _BitInt(kLoads * kBits);
#pragma unroll
    for (int r = 0; r < kPerLoad; ++r) {
      Run run = 0;
#pragma unroll
      for (int i = 0; i < kLoads; ++i) run |= Run(element(held[i][0], r)) << i * kBits;
      *reinterpret_cast<Run*>(staged(own_rows() + r, own_run())) = run;
    }
  }

  INLINE const Element* at(int tensor, int row, int k) const {
    return static_cast<const Element*>(tensors[tensor].data) + tensors[tensor].index(rows.member, row, k);
  }

  // From each tensor's bits.
  template <class Bits>
  static INLINE Element value(Bits bits) {
    if constexpr (Function::kIsGiven) {
      float inputs[kTensors];
#pragma unroll
      for (int t = 0; t < kTensors; ++t) inputs[t] = Format::to_float(bits(t));
      return Format::round(Function::of(inputs));
    } else {
      return bits(0);
    }
  }

  INLINE void gather(int k, int end) {
#pragma nounroll
    for (u32 index = threadIdx.x; index < kRows * kDepth; index += kThreads) {
      const int row = index / kDepth, column = index % kDepth;
      const bool inside = rows.has(row) && k + column < end;
      *staged(row, column) = inside ? value([&](int t) { return *at(t, rows.row(row), k + column); }) : 0;
    }
  }

  const Matrix* tensors;
  Rows rows;
  Way way;
  const Element* next[kLoads][kTensors];
  i64 step;
  Vector held[kLoads][kTensors];
};
