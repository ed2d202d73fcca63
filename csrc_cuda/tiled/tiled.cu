// out = a @ b.T + bias for any sizes and layouts, on mma.sync.
//
// A CTA computes one of the scheduler's tiles, over one split of K: the grid is tiles by splits. Both
// operands come through a ring of stages in shared memory (tiled/operand_tile.cuh). The warps divide the tile
// along M and N, and each stage along K. A warp loads the fragments of its next step while it multiplies
// those of this one, and the copies for a later stage are spread between the steps, so there is one barrier
// to a stage.
//
// The accumulators leave through epilogue/output_tile.cuh, which adds those of the warps and, in a cluster,
// of the CTAs. Without a cluster, each split writes a result of its own, for tiled/sum_splits.cu.
//
// Config (backends/cuda/kernels/tiled/config.py) has:
//   kRows, kColumns             the tile
//   kDepthBytes, kStages        of K in a stage, and the stages of the ring
//   kTransposedA, kTransposedB  whether an operand is column-major
//   kRagged                     see `Loads` in tiled/operand_tile.cuh
//   Scheduler                   orders the tiles (schedule/scheduler.cuh)
//   Math, Warps                 the instruction (ptx/mma.cuh), and the layout of the warps
//   Epilogue                    stores the result
// FunctionA and FunctionB make fused operands (tiled/fused_tile.cuh).
#include "epilogue/output_tile.cuh"
#include "ptx/mma.cuh"
#include "schedule/grouped.cuh"
#include "tiled/batch.cuh"
#include "tiled/fused_tile.cuh"

template <class Config>
struct Tiled {
  using Math = typename Config::Math;
  using Warps = typename Config::Warps;
  using Epilogue = typename Config::Epilogue;
  using Scheduler = typename Config::Scheduler;
  static_assert(!Scheduler::kWaitsForProducer, "CTAs that wait would leave the producer no room");
  static constexpr int kRows = Config::kRows, kColumns = Config::kColumns, kDepthBytes = Config::kDepthBytes;
  static constexpr int kStages = Config::kStages;
  static constexpr bool kRagged = Config::kRagged;

  struct Arguments : Tensors<FunctionA::kTensors + FunctionB::kTensors> {
    Lines a, b;
    Epilogue epilogue;
    Batch batch;
    i64 split_stride;  // bytes between the splits' results; 0 if they are a cluster
    typename Scheduler::Arguments tiles;
    int k, split_length;
  };

  static constexpr int kElementBytes = Math::Operand::kBytes;
  static constexpr Loads kLoads = Math::kTuring ? (kRagged ? Loads::kRaggedByRegisters : Loads::kByRegisters)
                                                : (kRagged ? Loads::kRagged : Loads::kAsync);
  template <class Function, int kExtent, bool kTransposed>
  using Operand =
      Either<Function::kIsGiven,
             FusedTile<Function, typename Math::Operand, kExtent, kDepthBytes, Warps::kThreads>,
             OperandTile<kExtent, kDepthBytes, kElementBytes, kTransposed, Warps::kThreads, kLoads>>;
  using A = Operand<FunctionA, kRows, Config::kTransposedA>;
  static constexpr int kSides = Epilogue::kSides;  // of b: see epilogue/gated.cuh
  static_assert(kSides == 1 || !(Config::kTransposedB || FunctionB::kIsGiven),
                "two sides must make one tile");
  using B = Operand<FunctionB, kColumns / kSides, Config::kTransposedB>;
  static constexpr int kStageBytes = A::kBytes + kSides * B::kBytes;
  using Output = BlockOutput<typename Math::Sum, kRows, kColumns, Warps, kStages * kStageBytes>;

  static constexpr int kSteps = kDepthBytes / 32 / Warps::kK;
  static constexpr int kFragmentsA = Output::kWarpRows / 16, kFragmentsB = Output::kWarpColumns / 16;
  static_assert(kSteps && kFragmentsA && kFragmentsB, "each warp needs a fragment");
  static_assert(Output::Tile::kBytes <= kStages * kStageBytes, "the output tile takes the ring's place");

  struct Fragments {
    uint4 a[kFragmentsA], b[kFragmentsB];
  };

  static INLINE void run(const Arguments& arguments) {
    WorkTile tile;
    if (!own_tile<Scheduler>(arguments.tiles, arguments.epilogue.unscaled().out, tile)) return;
    const Batch& batch = arguments.batch;
    const int first_row = tile.rows.begin + tile.row * kRows, m = tile.rows.end;
    const int first_column = tile.columns.begin + tile.column * (kColumns / kSides), n = tile.columns.end;
    const int k_begin = blockIdx.y * arguments.split_length,
              k_end = min(k_begin + arguments.split_length, arguments.k);
    A a(arguments.a, batch.offset(batch.a, tile.member), first_row, m, k_begin, k_end);
    const i64 b_offset = batch.offset(batch.b, tile.member);
    B b(arguments.b, b_offset, first_column, n, k_begin, k_end);
    B up(arguments.b, b_offset + arguments.epilogue.side_rows() * arguments.b.stride, first_column, n,
         k_begin, k_end);
    const u32 a_lane = A::template lane_offset<true>(Warps::m() * Output::kWarpRows, Warps::k() * kSteps);
    const u32 b_lane = B::template lane_offset<false>(Warps::n() * Output::kWarpColumns, Warps::k() * kSteps);

    const u32 ring = dynamic_shared_address();
    const auto after = [&](u32 stage) {
      return stage == ring + (kStages - 1) * kStageBytes ? ring : stage + kStageBytes;
    };
    u32 reading = ring, filling = ring;
    const auto copy = [&](int part, int parts) {
      a.copy(filling, (A::kCopies * part + parts - 1) / parts, (A::kCopies * (part + 1) + parts - 1) / parts);
      const int first = (B::kCopies * part + parts - 1) / parts,
                last = (B::kCopies * (part + 1) + parts - 1) / parts;
      b.copy(filling + A::kBytes, first, last);
      if constexpr (kSides == 2) up.copy(filling + A::kBytes + B::kBytes, first, last);
    };
    const auto finish_stage = [&] {
      a.finish_stage(filling), b.finish_stage(filling + A::kBytes);
      if constexpr (kSides == 2) up.finish_stage(filling + A::kBytes + B::kBytes);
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
    if constexpr (FunctionA::kIsGiven) a.start(arguments, 0, batch.member(tile.member));
    if constexpr (FunctionB::kIsGiven) b.start(arguments, FunctionA::kTensors, batch.member(tile.member));
#pragma unroll 1
    for (int i = 0; i < kStages - 1; ++i) copy(0, 1), finish_stage();
    wait_for_stage();

    typename Math::Sums acc[kFragmentsA][2 * kFragmentsB] = {};
    Fragments next;
    load(next, 0);
#pragma unroll 1
    for (int k = k_begin; k < k_end; k += kDepthBytes / kElementBytes) {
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
          Math::multiply(acc[i][j], now.a[i], j % 2 ? uint2{pair.z, pair.w} : uint2{pair.x, pair.y});
        }
      }
    }
    if constexpr (!Math::kTuring) cp_async_wait<0>();
    __syncthreads();

    const Epilogue epilogue =
        arguments.epilogue.of_expert(Scheduler::kGrouped * tile.member)
            .shifted(batch.offset(batch.out, tile.member) + blockIdx.y * arguments.split_stride,
                     batch.offset(batch.bias, tile.member), batch.member(tile.member));
    const bool in_cluster = !arguments.split_stride;
    Output::template finish<Epilogue>(
        ring, in_cluster ? blockIdx.y : 0, in_cluster ? gridDim.y : 1,
        [&](int i, int j) { return acc[i][j].widened(); },
        [&](int row, int column, const auto& runs) {
          row += first_row, column += first_column;
          if (row < m && column < n) epilogue.store(row, column, runs, n - column);
        });
  }
};
