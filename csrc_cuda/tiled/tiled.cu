// out = a @ b.T + bias for any sizes and layouts, on mma.sync.
//
// A block computes one tile of one member of the batch, over one share of K: the grid is tiles by shares.
// Both operands come through a ring of stages in shared memory (tiled/operand_tile.cuh). The warps split the
// tile along M and N, and each stage along K. A warp loads the fragments of its next step while it multiplies
// those of this one, and the copies for a later stage are spread between the steps, so there is one barrier
// to a stage.
//
// The sums leave through epilogue/output_tile.cuh, which adds those of the warps and, in a cluster, of the
// blocks. Without a cluster, each share writes a result of its own, for tiled/sum_splits.cu.
//
// Policies: Math (ptx/mma.cuh) multiplies, Warps lays the warps out, Epilogue stores the result. DecoderA and
// DecoderB (formats/decoders.cuh) are for quantised operands. With kBlock, a stage's sums are scaled by those
// of its block of that many values of k, and then added to the totals. FunctionA and FunctionB make fused
// operands (tiled/fused_tile.cuh).
#include "epilogue/output_tile.cuh"
#include "ptx/mma.cuh"
#include "schedule/tile_order.cuh"
#include "tiled/decoded_tile.cuh"
#include "tiled/fused_tile.cuh"

template <class Math, class Warps, class Epilogue, int kRows, int kColumns, int kDepthBytes, int kStages,
          bool kTransposedA, bool kTransposedB, bool kRagged, class DecoderA, class DecoderB, int kBlock>
struct Tiled {
  struct Arguments : Tensors<FunctionA::kTensors + FunctionB::kTensors> {
    Lines a, b;
    Epilogue epilogue;
    Batch batch;
    i64 share_stride;  // bytes between the shares' results; 0 if they are a cluster
    TileOrder order;
    int m, n, k, k_share;
  };

  static constexpr int kElementBytes = Math::Operand::kBytes;
  static constexpr Loads kLoads = Math::kTuring ? (kRagged ? Loads::kRaggedByRegisters : Loads::kByRegisters)
                                                : (kRagged ? Loads::kRagged : Loads::kAsync);
  template <class Decoder, class Function, int kExtent, bool kTransposed>
  using Operand =
      Either<Function::kIsGiven,
             FusedTile<Function, typename Math::Operand, kExtent, kDepthBytes, Warps::kThreads>,
             Either<Decoder::kRuns == 1,
                    OperandTile<kExtent, kDepthBytes, kElementBytes, kTransposed, Warps::kThreads, kLoads>,
                    DecodedTile<Decoder, kExtent, kDepthBytes, Warps::kThreads>>>;
  using A = Operand<DecoderA, FunctionA, kRows, kTransposedA>;
  using B = Operand<DecoderB, FunctionB, kColumns, kTransposedB>;
  static constexpr int kStageBytes = A::kBytes + B::kBytes;
  using Output = BlockOutput<typename Math::Sum, kRows, kColumns, Warps, kStages * kStageBytes>;

  static constexpr int kSteps = kDepthBytes / 32 / Warps::kK;
  static constexpr int kFragmentsA = Output::kWarpRows / 16, kFragmentsB = Output::kWarpColumns / 16;
  static_assert(kSteps && kFragmentsA && kFragmentsB, "each warp needs a fragment");
  static_assert(Output::Tile::kBytes <= kStages * kStageBytes, "the output tile takes the ring's place");

  struct Fragments {
    uint4 a[kFragmentsA], b[kFragmentsB];
  };

  static INLINE void run(const Arguments& arguments) {
    const TileOrder::Place place = arguments.order[blockIdx.x];
    const Batch& batch = arguments.batch;
    const int first_row = place.row * kRows, first_column = place.column * kColumns;
    const int k_begin = blockIdx.y * arguments.k_share, k_end = min(k_begin + arguments.k_share, arguments.k);
    A a(arguments.a, batch.offset(batch.a, place.batch), first_row, arguments.m, k_begin, k_end);
    B b(arguments.b, batch.offset(batch.b, place.batch), first_column, arguments.n, k_begin, k_end);
    const u32 a_lane = A::template lane_offset<true>(Warps::m() * Output::kWarpRows, Warps::k() * kSteps);
    const u32 b_lane = B::template lane_offset<false>(Warps::n() * Output::kWarpColumns, Warps::k() * kSteps);

    const u32 ring = dynamic_shared_address();
    const auto after = [&](u32 stage) {
      return stage == ring + (kStages - 1) * kStageBytes ? ring : stage + kStageBytes;
    };
    u32 reading = ring, filling = ring;
    const auto copy = [&](int part, int parts) {
      a.copy(filling, (A::kCopies * part + parts - 1) / parts, (A::kCopies * (part + 1) + parts - 1) / parts);
      b.copy(filling + A::kBytes, (B::kCopies * part + parts - 1) / parts,
             (B::kCopies * (part + 1) + parts - 1) / parts);
    };
    const auto finish_stage = [&] {
      a.finish_stage(filling), b.finish_stage(filling + A::kBytes);
      if constexpr (!Math::kTuring) cp_async_commit();
      filling = after(filling);
    };
    const auto wait_for_stage = [&] {
      if constexpr (!Math::kTuring) cp_async_wait<kStages - 2>();
      __syncthreads();
    };
    const auto load = [&](Fragments& to, int step) {
#pragma unroll
      for (int i = 0; i < kFragmentsA; ++i) to.a[i] = A::fragment(reading, a_lane, 16 * i, step);
#pragma unroll
      for (int j = 0; j < kFragmentsB; ++j) to.b[j] = B::fragment(reading + A::kBytes, b_lane, 16 * j, step);
    };

    if constexpr (kHasDependentLaunch) wait_for_previous_kernel();
    if constexpr (Epilogue::kScales)
      a.start(arguments.epilogue.scales.inner_a), b.start(arguments.epilogue.scales.inner_b);
    if constexpr (FunctionA::kIsGiven) a.start(arguments, 0, batch.member(place.batch));
    if constexpr (FunctionB::kIsGiven) b.start(arguments, FunctionA::kTensors, batch.member(place.batch));
#pragma unroll 1
    for (int i = 0; i < kStages - 1; ++i) copy(0, 1), finish_stage();
    wait_for_stage();

    typename Math::Sums sums[kFragmentsA][2 * kFragmentsB] = {};
    Fragments next;
    load(next, 0);
#pragma unroll 1
    for (int k = k_begin; k < k_end; k += kDepthBytes / kElementBytes) {
      const StageScales<kBlock, kFragmentsA, 2 * kFragmentsB> scales(
          arguments, first_row + Warps::m() * Output::kWarpRows,
          first_column + Warps::n() * Output::kWarpColumns, k);
      typename Math::Sums partial[kFragmentsA][2 * kFragmentsB] = {};
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const Fragments now = next;
        // Every warp had read the stage that is being filled before it passed the last barrier.
        constexpr int kParts = kSteps == 1 || Math::kTuring ? 1 : kSteps - 1;
        if (step < kSteps - 1) load(next, step + 1);
        if (step < kParts) copy(step, kParts);
        if (step == kSteps - 1) {
          finish_stage(), wait_for_stage();
          reading = after(reading);
          load(next, 0);
        }
#pragma unroll
        for (int index = 0; index < kFragmentsA * 2 * kFragmentsB; ++index) {
          // Back and forth, so that each instruction shares an operand with the last.
          const int j = index / kFragmentsA,
                    i = j % 2 ? kFragmentsA - 1 - index % kFragmentsA : index % kFragmentsA;
          const uint4 pair = now.b[j / 2];
          Math::multiply((kBlock ? partial : sums)[i][j], now.a[i],
                         j % 2 ? uint2{pair.z, pair.w} : uint2{pair.x, pair.y});
        }
      }
      if constexpr (kBlock > 0) scales.promote(sums, partial);
    }
    if constexpr (!Math::kTuring) cp_async_wait<0>();
    __syncthreads();

    const Epilogue epilogue =
        arguments.epilogue.shifted(batch.offset(batch.out, place.batch) + blockIdx.y * arguments.share_stride,
                                   batch.offset(batch.bias, place.batch), batch.member(place.batch));
    const bool in_cluster = !arguments.share_stride;
    Output::finish(
        ring, in_cluster ? blockIdx.y : 0, in_cluster ? gridDim.y : 1,
        [&](int i, int j) { return sums[i][j].widened(); },
        [&](int row, int column, const Run<typename Math::Sum>& run) {
          row += first_row, column += first_column;
          if (row < arguments.m && column < arguments.n)
            epilogue.store(row, column, run, arguments.n - column);
        });
  }
};
