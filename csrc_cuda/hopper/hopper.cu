// out = a @ b.T + bias on wgmma, for aligned operands (sm_90a). Persistent and warp-specialised.
//
// One CTA stays on each SM and takes tile after tile (hopper/work.cuh). One producer thread for each operand
// feeds a ring by TMA (hopper/operand.cuh, hopper/pipeline.cuh), running on into the next tile, while up to
// four consumer warpgroups multiply, 64 rows each. Here `rows` is whichever operand lies along wgmma's M: a,
// or with kSwapped b, which lets the tile fit the number of tokens in steps of 16.
//
// A cluster does one of two things. Two CTAs along x take neighbouring tiles, and load what they share only
// once, by multicast. Or CTAs along y split K (hopper/reduce.cuh). The accumulators leave by
// hopper/tma_output.cuh or hopper/output.cuh.
//
// Shared memory holds the ring, then each warp's output buffers, then what other CTAs send.
//
// Config (backends/cuda/kernels/hopper/config.py) has:
//   kRows, kColumns  the tile
//   kSwapped         see above
//   kTeams           so many warpgroups take the same rows, and a part of each line. That hides the time for
//                    decoding where there are too few rows to do it.
//   kMaxStages       of the ring
//   kOutputBuffers   of each consumer warp
//   kTmaStore        whether TMA stores the result, which then has the format `Result`
//   kEarlyTensors    how many of the epilogue's tensors such a store loads into registers beforehand
//   kRegisters       unless 0, the producers are a whole warpgroup, and give up their registers so that each
//                    consumer thread has this many
//   Scheduler        orders the tiles (schedule/scheduler.cuh)
//   Math             multiplies a line (hopper/math.cuh, hopper/decoding.cuh), and reads more of Config
//   Epilogue         stores the result
#include "hopper/decoding.cuh"
#include "hopper/reduce.cuh"
#include "hopper/tma_output.cuh"
#include "schedule/streamed.cuh"

template <class Config>
struct Hopper {
  using Math = typename Config::Math;
  using Scheduler = typename Config::Scheduler;
  using Rows = typename Math::Rows;
  using Columns = typename Math::Columns;
  using Accumulators = typename Math::Accumulators;
  using Pipeline = HopperPipeline<Config, Rows::kBytes + Columns::kBytes>;
  using Output = Either<Config::kTmaStore, TmaOutput<Config>, NoTmaOutput>;

  struct Arguments {
    Rows rows;
    Columns columns;
    TensorMap out;
    typename Config::Epilogue epilogue;
    i64 out_batch_stride, bias_batch_stride;  // in bytes
    typename Scheduler::Arguments tiles;
    HopperPlan plan;
    int k;
  };

  static constexpr int kTeams = Config::kTeams, kTeamWarps = Config::kRows / 16, kWarps = kTeams * kTeamWarps;
  static constexpr int kBufferBytes = Config::kOutputBuffers * kOutputBufferBytes;
  static constexpr int kProducerRegisters = kWarps == 16 ? 32 : 40;

  static INLINE int team(int warp) { return kTeams > 1 ? u32(warp) / kTeamWarps : 0; }
  static INLINE int in_team(int warp) { return warp - team(warp) * kTeamWarps; }

  // The main loop. Both loops run at least once: behind one that might not, ptxas 13.0 copies the
  // accumulators before the last wait.
  template <class Policy>
  static INLINE void multiply_tile(Pipeline& pipeline, Policy math, Accumulators& acc, Output& output,
                                   int warp) {
    const int lines = pipeline.plan.own_lines();
    // A warpgroup stalls behind these loads, so each makes them at another time, once the ring has filled.
    const int fetch_line = min(lines - 1, 2 + warp / 4 * 6 + blockIdx.x % 4);
    int line = 0, previous = -1;
    do {
      const int end = min(line + pipeline.plan.stage_lines, lines);
      u32 address = pipeline.stage() + team(warp) * Pipeline::kPartBytes;
      pipeline.wait_until_full();
#pragma unroll 1
      do {
        const auto release = [&] {
          if (previous >= 0) pipeline.release(previous);
        };
        math.multiply(acc, address + in_team(warp) / 4 * Rows::kWarpgroupBytes, address + Rows::kBytes, line,
                      release);
        if (EpilogueFunction::kTensors && line == fetch_line) output.fetch_tensors();
        address += Pipeline::kLineStep;
        previous = -1;
      } while (++line < end);
      previous = pipeline.slot;
      pipeline.advance();
    } while (line < lines);
    wgmma_wait<0>();
    pipeline.release(previous);
    math.finish(acc);
  }

  // All that a consumer warp does.
  template <class Policy>
  static INLINE void consume(const Arguments& arguments, Pipeline pipeline, int warp) {
    const HopperPlan& plan = pipeline.plan;
    const u32 own_buffers = pipeline.behind_ring() + warp * kBufferBytes;
    const u32 inboxes = pipeline.behind_ring() + kWarps * kBufferBytes;
    if (plan.in_cluster()) cluster_wait();
    Scheduler scheduler(arguments.tiles);
    int turn = 0;
    for (u32 index = plan.first_tile(); scheduler.has(index); index += plan.tile_step()) {
      const BlockTile at = place<Config>(scheduler.tile(index), plan);
      const WarpTile tile = {
          at.row + 16 * in_team(warp), at.column, at.rows, at.columns, arguments.k, plan.first_line()};
      Accumulators acc;
      if constexpr (Math::kPromotes) memset(acc, 0, sizeof acc);
      wait_for_previous_kernel(!Scheduler::kWaitsForProducer);  // the next one's CTAs would take its room
      const TileScales<Config::kSwapped, Config::kColumns> scales(arguments.epilogue, tile);
      const BiasEpilogue& rest = arguments.epilogue.unscaled();
      Output output(rest, tile, at.member);
      multiply_tile(pipeline, Policy(arguments.epilogue, tile), acc, output, warp);
      const auto fragment = [&](int j) { return scales.apply(arguments.epilogue, acc[j], j); };
      if (tile.row >= tile.rows) continue;
      if constexpr (kTeams > 1) {
        if (!add_across_teams<kTeams, kTeamWarps, kBufferBytes>(acc, warp, own_buffers)) continue;
      }
      if (!Config::kTmaStore && gridDim.y > 1 &&
          !add_across_cluster(acc, warp, inboxes, pipeline.barriers.landed[warp]))
        continue;
      if constexpr (Config::kTmaStore) {
        output.store(fragment, own_buffers, turn, arguments.out);
      } else {
        store_by_warp<Config::kSwapped, decltype(+fragment(0).value[0]), Config::kColumns / 8>(
            fragment, own_buffers,
            rest.shifted(at.member * arguments.out_batch_stride, at.member * arguments.bias_batch_stride,
                         {0, u32(at.member)}),
            tile.row, tile.column, tile.rows, tile.columns);
      }
    }
    if (Config::kTmaStore && lane_index() == 0) wait_until_stores_are_read<0>();
  }

  static INLINE void run(const Arguments& arguments) {
    // Early, so that setting up hides the load. Only prepared weights may be read before the PDL wait.
    u32 usual = 0;
    if constexpr (Math::kHasShortcut) {
      if (arguments.rows.prepared) usual = Math::load_usual_flag(arguments.epilogue);
    }
    using Barriers = typename Pipeline::Barriers;
    __shared__ Barriers storage;
    // Through a shuffle, or the compiler would derive these again at each use, from a slow special register.
    Barriers& barriers = *static_cast<Barriers*>(__cvta_shared_to_generic(uniform(shared_address(&storage))));
    const u32 ring = uniform((dynamic_shared_address() + 1023) & ~1023u);  // as the swizzle needs
    const Pipeline pipeline{arguments.plan, barriers, ring};
    const int warp = warp_index(), lane = lane_index();
    if (warp == 0) {
      if (lane < arguments.plan.stages) {
        barriers.full[lane].init(2);
        barriers.empty[lane].init(kWarps << arguments.plan.paired);
      }
      if (lane < kTeamWarps) barriers.landed[lane].init(1);
      publish_barriers_to_cluster();
      fence_for_copy_engine();
    } else if (warp >= kWarps && elect_one()) {
      (warp == kWarps ? arguments.rows.map : arguments.columns.map).prefetch_descriptor();
    }
    __syncthreads();
    if (arguments.plan.in_cluster()) cluster_arrive();
    if (warp < kWarps) {
      if constexpr (Config::kRegisters > 0) grow_registers<Config::kRegisters>();
      if constexpr (Math::kHasShortcut) {
        if (uniform(usual)) return consume<typename Math::Shortcut>(arguments, pipeline, warp);
      }
      consume<Math>(arguments, pipeline, warp);
    } else {
      if constexpr (Config::kRegisters > 0) shrink_registers<kProducerRegisters>();
      if (warp == kWarps && elect_one())
        arguments.rows.template produce<Config>(arguments.tiles, pipeline, 0);
      if (warp == kWarps + 1 && elect_one())
        arguments.columns.template produce<Config>(arguments.tiles, pipeline, Rows::kBytes);
    }
  }
};
