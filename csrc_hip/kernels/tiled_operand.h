// An operand of the tiled kernel. `load` starts on the next stage, 128 bytes of K, `commit` makes that the
// current one, and `read` gives a vector of one of its rows.
//
// Config: Format, kThreads.
#pragma once
#include "epilogue/matrix.h"
#include "isa/wave.h"

using Format = Config::Format;

constexpr int kThreads = Config::kThreads, kStageVectors = 8, kBytes = Format::kBits / 8;
constexpr int kPerLoad = sizeof(Vector) / kBytes;  // elements
constexpr int kDepth = kStageVectors * kPerLoad;   // values of k in a stage

template <class Function>
constexpr int kTensorsOf = Function::kIsGiven ? Function::kTensors : 1;

// What one piece of work takes of an operand.
struct Part {
  int member, first_row, rows, k_begin, k_end;
};

// Through LDS, where vector v of row r is in place v ^ r % 8. A fused operand has a Function of several
// tensors.
//
// Whole stages of aligned, contiguous rows or columns are loaded ahead, in vectors; for columns a thread
// takes a run of kLoads values of k and transposes them. Rows past the edge repeat earlier ones. Anything
// else is gathered element by element when it is needed, with zeros past K.
template <int kRows, class Function>
class StagedOperand {
  static constexpr int kTensors = kTensorsOf<Function>;
  static constexpr int kLoads = kRows * kStageVectors / kThreads, kRuns = kDepth / kLoads;
  using Element = typename Format::Bits;
  enum Way { kByRows, kByColumns, kGathered };

 public:
  static constexpr int kLdsVectors = kRows * kStageVectors;

  INLINE StagedOperand(Vector* lds, const Matrix* tensors, const Part& part)
      : lds(lds), tensors(tensors), part(part), way(way_to_load()) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int row = way == kByRows ? min(part.first_row + own_row(i), part.rows - 1)
                                     : min(part.first_row + own_rows(), part.rows - kPerLoad);
      const int k = way == kByRows ? own_vector() * kPerLoad : own_run() + i;
#pragma unroll
      for (int t = 0; t < kTensors; ++t) next[i][t] = at(t, row, part.k_begin + k);
    }
    step = kDepth * (Function::kIsGiven ? 1 : tensors[0].column_stride);
  }

  INLINE void load(int k) {
    if (is_gathered(k)) return;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
#pragma unroll
      for (int t = 0; t < kTensors; ++t)
        held[i][t] = *reinterpret_cast<const Vector*>(next[i][t]), next[i][t] += step;
    }
  }

  INLINE void commit(int k) {
    if (is_gathered(k)) return gather(k);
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
      lds[place(own_row(i), own_vector())] = values;
    }
  }

  // `row` is the first of the wave's.
  INLINE Vector read(int row, int tile, int step, int vector) const {
    return lds[place(row + 16 * tile + lane_index() % 16, step + vector)];
  }

 private:
  static INLINE int own_row(int load) { return (load * kThreads + threadIdx.x) / kStageVectors; }
  static INLINE int own_vector() { return threadIdx.x % kStageVectors; }
  static INLINE int own_rows() { return threadIdx.x / kRuns * kPerLoad; }
  static INLINE int own_run() { return threadIdx.x % kRuns * kLoads; }
  static INLINE u32 place(u32 row, u32 vector) { return row * kStageVectors + (vector ^ row % 8); }

  static INLINE Element element(Vector vector, int index) {
    return vector[index * kBytes / 4] >> index * kBytes % 4 * 8;
  }

  INLINE Element* staged(u32 row, u32 k) const {
    return reinterpret_cast<Element*>(lds + place(row, k / kPerLoad)) + k % kPerLoad;
  }

  INLINE Way way_to_load() const {
    bool by_rows = true;
    const auto is_aligned = [&](int t, i64 stride) {
      return (u64(at(t, 0, 0)) | stride * kBytes) % sizeof(Vector) == 0;
    };
#pragma unroll
    for (int t = 0; t < kTensors; ++t)
      by_rows &= tensors[t].column_stride == 1 && is_aligned(t, tensors[t].row_stride);
    const bool by_columns = !Function::kIsGiven && tensors[0].row_stride == 1 &&
                            is_aligned(0, tensors[0].column_stride) &&
                            (part.first_row + kRows <= part.rows || part.rows % kPerLoad == 0);
    return by_rows ? kByRows : by_columns ? kByColumns : kGathered;
  }

  INLINE bool is_gathered(int k) const { return way == kGathered || k + kDepth > part.k_end; }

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
    return static_cast<const Element*>(tensors[tensor].data) + tensors[tensor].index(part.member, row, k);
  }

  // From each tensor's bits.
  template <class Bits, class F = Format>
  static INLINE Element value(Bits bits) {
    if constexpr (Function::kIsGiven) {
      float inputs[kTensors];
#pragma unroll
      for (int t = 0; t < kTensors; ++t) inputs[t] = F::to_float(bits(t));
      return F::round(Function::of(inputs));
    } else {
      return bits(0);
    }
  }

  INLINE void gather(int k) {
#pragma nounroll
    for (u32 index = threadIdx.x; index < kRows * kDepth; index += kThreads) {
      const int row = index / kDepth, column = index % kDepth;
      const bool inside = part.first_row + row < part.rows && k + column < part.k_end;
      *staged(row, column) =
          inside ? value([&](int t) { return *at(t, part.first_row + row, k + column); }) : 0;
    }
  }

  Vector* lds;
  const Matrix* tensors;
  Part part;
  Way way;
  const Element* next[kLoads][kTensors];
  i64 step;
  Vector held[kLoads][kTensors];
};

// Weights that `prepare` has shuffled into MFMA's order (docs/formats.md) go straight to each wave's
// registers.
template <int kTiles>
class ShuffledOperand {
 public:
  // The part is the wave's. Tiles past the edge repeat the last.
  INLINE ShuffledOperand(const Matrix& matrix, const Part& part) : k_end(part.k_end) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int row = min(part.first_row + 16 * tile, part.rows - 1);
      const i64 index = matrix.index(part.member, row / 16, 16 * i64(part.k_begin));
      from[tile] = static_cast<const Vector*>(matrix.data) + index / kPerLoad + lane_index();
    }
  }

  INLINE void load(int k) {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const bool inside = k + (i % 2 * 4 + lane_index() / 16) * kPerLoad < k_end;
      next[i] = inside ? *from[i / 2] : Vector{};
      from[i / 2] += kWaveSize;
    }
  }

  INLINE void commit(int /*k*/) {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) current[i] = next[i];
  }

  INLINE Vector read(int /*row*/, int tile, int step, int /*vector*/) const {
    return current[2 * tile + step / 4];
  }

 private:
  int k_end;
  const Vector* from[kTiles];
  Vector next[2 * kTiles], current[2 * kTiles];
};
