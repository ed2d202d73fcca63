// out = a @ b.T + bias on wgmma, for aligned operands (sm_90a). Persistent and warp-specialised.
//
// One CTA stays on each SM and takes tile after tile (hopper/work.cuh). One producer thread for each operand
// feeds a ring by TMA (hopper/operand.cuh, hopper/pipeline.cuh), running on into the next tile, while up to
// four consumer warpgroups multiply, 64 rows each. Here `rows` is whichever operand lies along wgmma's M: a,
// or with kSwapped b, which lets the tile fit the number of tokens in steps of 16.
//
// A cluster does one of two things. Two CTAs along x take neighbouring tiles, and load what they share only
// once, by multicast. Or CTAs along y split K (hopper/reduce.cuh). The accumulators leave by
// hopper/tma_output.cuh, hopper/transposed_output.cuh or hopper/output.cuh.
//
// Shared memory holds a `Header`, the ring, then each warp's output buffers, then what other CTAs send,
// unless that takes the ring's place.
//
// Config (backends/cuda/kernels/hopper/config.py) has:
//   kRows, kColumns  the tile
//   kSpareRows       so many of its rows are neither loaded nor stored. That spreads N over more SMs than
//                    wgmma's 64 rows would.
//   kSwapped         see above
//   kTeams           so many warpgroups take the same rows, and a part of each line. That hides the time for
//                    decoding where there are too few rows to do it.
//   kPieces          of the columns, whose partial sums are promoted one after another
//   kStagesPerLine   2 if a line is so large that each half is a stage, which leaves more of them in flight
//   kMaxStages       of the ring, and kMaxLines in all of them
//   kHeaderBytes     what the host has left for the static shared memory
//   kOutputBuffers   of each consumer warp
//   kTmaStore        whether TMA stores the result, which then has the format `Result`
//   kEarlyTensors    how many of the epilogue's tensors such a store loads into registers beforehand
//   kRegisters       unless 0, the producers are a whole warpgroup, and give up their registers so that each
//                    consumer thread has this many
//   kBlockScales     whether an operand has an fp32 scale for each 128 values of K; kColumnScales of
//                    them for the tile's columns (hopper/block_scales.cuh)
//   Scheduler        orders the tiles (schedule/scheduler.cuh)
//   Math             multiplies a line (hopper/math.cuh, decoding.cuh, promoting.cuh)
//   Epilogue         stores the result
#include "hopper/decoding.cuh"
#include "hopper/promoting.cuh"
#include "hopper/reduce.cuh"
#include "hopper/tma_output.cuh"
#include "hopper/transposed_output.cuh"
#include "schedule/streamed.cuh"

constexpr int kSwizzleBytes = 1024;  // after which the swizzle repeats
extern __shared__ __align__(kSwizzleBytes)
char swizzled_shared[];

template <class Config>
struct Hopper {
  using Math = typename Config::Math;
  using Scheduler = typename Config::Scheduler;
  using Epilogue = typename Config::Epilogue;
  using Warps = TeamWarps<Config>;
  using Rows = typename Math::Rows;
  using Columns = typename Math::Columns;
  using Accumulators = typename Math::Accumulators;
  using Pipeline = HopperPipeline<Config, Rows::kBytes + Columns::kBytes>;
  using Scales = BlockScales<Config>;
  using Output =
      Either<Config::kTmaStore, Either<Config::kSwapped, TransposedTmaOutput<Config>, TmaOutput<Config>>,
             NoTmaOutput>;

  struct Arguments {
    Rows rows;
    Columns columns;
    TensorMap out;
    Epilogue epilogue;
    i64 out_batch_stride, bias_batch_stride;  // in bytes
    typename Scheduler::Arguments tiles;
    HopperPlan plan;
    int k;
  };

  struct alignas(kSwizzleBytes) Header {
    typename Pipeline::Barriers barriers;
    Scales scales;
    typename Scheduler::Table table;
  };
  static_assert(sizeof(Header) <= Config::kHeaderBytes, "the ring would not fit");

  static constexpr int kTeams = Config::kTeams, kTeamWarps = Warps::kCount, kWarps = kTeams * kTeamWarps;
  static constexpr int kBufferBytes = Config::kOutputBuffers * kOutputBufferBytes;
  static constexpr bool kMaySplit = !Scheduler::kGrouped && (Config::kSwapped || !Config::kTmaStore);
  static constexpr int kProducerRegisters = kWarps == 16 ? 32 : 40;

  static INLINE LinePart part_at(u32 address, u32 scales, int warp) {
    return {address + Rows::warp_offset(Warps::in_team(warp) / Math::kRowWarps * Math::kRowWarps),
            address + Rows::kBytes, scales + 4 * (kWarpRows * Warps::in_team(warp) + quad_index()),
            scales + Scales::kColumnsAt};
  }

  // The main loop. Each loop runs at least once: behind one that might not, ptxas 13.0 copies the
  // accumulators before the last wait.
  template <class Policy>
  static INLINE void multiply_tile(Pipeline& pipeline, Policy math, Accumulators& acc, Output& output,
                                   int warp, int lines) {
    // A warpgroup stalls behind these loads, so each makes them at another time, once the ring has filled.
    const int fetch_line = min(lines - 1, 2 + warp / 4 * 6 + blockIdx.x % 4);
    int line = 0, previous = -1;
    const auto release = [&] {
      if (previous >= 0) pipeline.release(previous);
    };
    const auto next_stage = [&] { previous = pipeline.slot, pipeline.advance(); };
    do {
      if constexpr (Config::kStagesPerLine == 2) {
#pragma unroll
        for (int half = 0; half < 2; ++half, next_stage()) {
          pipeline.wait_until_full();
          math.multiply_half(acc, part_at(pipeline.stage(), pipeline.stage_scales(), warp), line, half,
                             release);
        }
        ++line;
      } else {
        const int end = min(line + pipeline.plan.stage_lines, lines);
        u32 address = pipeline.stage() + Warps::team(warp) * Pipeline::kPartBytes;
        u32 scales = pipeline.stage_scales() + Warps::team(warp) * Scales::kPartBytes;
        pipeline.wait_until_full();
#pragma unroll 1
        do {
          math.multiply(acc, part_at(address, scales, warp), line, release);
          if (EpilogueFunction::kTensors && line == fetch_line) output.fetch_tensors();
          address += Pipeline::kLineStep, scales += kTeams * Scales::kPartBytes;
          previous = -1;
        } while (++line < end);
        next_stage();
      }
    } while (line < lines);
    wgmma_wait<0>();
    if (!Config::kBlockScales) pipeline.release(previous);
    math.finish(acc);
    if (Config::kBlockScales) pipeline.release(previous);  // only now are they sure to have been read
  }

  // In place of that, by a warpgroup whose rows all lie past the end of a group.
  static INLINE void skip_tile(Pipeline& pipeline) {
#pragma unroll 1
    for (int line = 0; line < pipeline.plan.own_lines();
         line += pipeline.plan.stage_lines, pipeline.advance()) {
      pipeline.wait_until_full();
      pipeline.release(pipeline.slot);
    }
  }

  // Unless ptxas knows that what a warp has read from the table is the same in all lanes, it serialises
  // wgmma.
  static INLINE int together(int value) { return Scheduler::kGrouped ? uniform(value) : value; }

  static INLINE decltype(auto) epilogue_of(const Arguments& arguments, int member) {
    if constexpr (Scheduler::kGrouped) {
      return Epilogue(arguments.epilogue.of_expert(member));
    } else {
      return (arguments.epilogue);
    }
  }

  // All that a consumer warp does.
  template <class Policy>
  static INLINE void consume(const Arguments& arguments, const Scheduler& scheduler, Pipeline pipeline,
                             int warp) {
    const HopperPlan& plan = pipeline.plan;
    const u32 own_buffers = pipeline.behind_ring() + warp * kBufferBytes;
    const u32 inboxes = plan.inboxes_in_ring ? pipeline.ring : pipeline.behind_ring() + kWarps * kBufferBytes;
    if (plan.in_cluster()) cluster_wait();
    const int lines = uniform(plan.own_lines());  // or each stage would read a slow special register for it
    int turn = 0;
    for (u32 index = plan.first_tile(); together(scheduler.has(index)); index += plan.tile_step()) {
      const BlockTile own =
          Scheduler::kGrouped ? pipeline.announced() : place<Config>(scheduler.tile(index), plan);
      const BlockTile at = {together(own.member), together(own.row), together(own.column), together(own.rows),
                            together(own.columns)};
      const Epilogue& epilogue = epilogue_of(arguments, at.member);
      const WarpTile tile = {at.row + kWarpRows * Warps::place(warp),
                             at.column,
                             at.rows,
                             at.columns,
                             arguments.k,
                             plan.first_line() * kTeams + Warps::team(warp),
                             kTeams,
                             Warps::side(warp) * epilogue.side_rows(),
                             epilogue.side_rows()};
      if (Scheduler::kGrouped && !Config::kSwapped && at.row + warp / 4 * 4 * kWarpRows >= at.rows) {
        skip_tile(pipeline);
        continue;
      }
      Accumulators acc;
      memset(acc, 0, sizeof acc);  // even where wgmma would: without this, ptxas 12.8 serialises those
      wait_for_previous_kernel(!Scheduler::kWaitsForProducer);  // the next one's CTAs would take its room
      const TileScales<Config> scales(epilogue, tile);
      const auto& rest = arguments.epilogue.unscaled();
      const i64 bias_offset = Scheduler::kGrouped ? at.member * arguments.bias_batch_stride : 0;
      Output output(rest, rest.bias.data + bias_offset, tile, Scheduler::kGrouped ? 0 : at.member);
      multiply_tile(pipeline, Policy(epilogue, tile), acc, output, warp, lines);
      const auto fragment = [&](int j) { return scales.apply(epilogue, acc[j], j); };
      if (kMaySplit && plan.inboxes_in_ring) sync_cluster();  // until no ring is in use
      if (tile.row >= tile.rows) continue;
      if constexpr (kTeams > 1) {
        if (!add_across_teams<kTeams, kTeamWarps, kBufferBytes>(acc, warp, own_buffers)) continue;
      }
      if (kMaySplit && gridDim.y > 1 &&
          !add_across_cluster<Warps>(acc, warp, inboxes, pipeline.barriers.landed[warp]))
        continue;
      if constexpr (Config::kTmaStore) {
        // Block scales usually come alone, and with a short K multiplying by ones would take a tenth of the
        // time.
        if constexpr (Config::kBlockScales) {
          if (!epilogue.has_outer_scales()) {
            output.store([&](int j) { return scales.apply(rest, acc[j], j); }, own_buffers, turn,
                         arguments.out);
            continue;
          }
        }
        output.store(fragment, own_buffers, turn, arguments.out);
      } else {
        store_by_warp<Config, decltype(+fragment(0).value[0])>(
            fragment, own_buffers,
            rest.shifted(at.member * arguments.out_batch_stride, at.member * arguments.bias_batch_stride,
                         {0, u32(at.member)}),
            tile, warp);
      }
    }
    if (Config::kTmaStore && lane_index() == 0) wait_until_stores_are_read<0>();
  }

  static INLINE void run(const Arguments& arguments) {
    // Early, so that setting up hides the load. A packed weight is prepared, so it may be read before the PDL
    // wait.
    u32 usual = 1;
    if constexpr (Math::kHasShortcut && Scheduler::kGrouped) {
      // By the last warps, as the first load the groups' ends meanwhile.
      for (int expert = blockDim.x - 1 - threadIdx.x; expert < arguments.tiles.groups.count;
           expert += blockDim.x)
        usual &= Math::load_usual_flag(epilogue_of(arguments, expert));
    } else if constexpr (Math::kHasShortcut) {
      usual = Math::load_usual_flag(arguments.epilogue);
    }
    __shared__ Header storage;
    // Through a shuffle, or the compiler would derive these again at each use, from a slow special register.
    Header& header = *static_cast<Header*>(__cvta_shared_to_generic(uniform(shared_address(&storage))));
    auto& barriers = header.barriers;
    const Pipeline pipeline{arguments.plan, barriers, uniform(shared_address(swizzled_shared)),
                            shared_address(&header.scales)};
    storage.scales.fill_with_ones();
    const int warp = warp_index(), lane = lane_index();
    if (warp == 0) {
      if (lane < arguments.plan.stages) {
        barriers.full[lane].init(2 + Scales::kArrivals);
        barriers.empty[lane].init(pipeline.releases_per_stage(kWarps));
      }
      if (lane < kTeamWarps) barriers.landed[lane].init(1);
      publish_barriers_to_cluster();
      fence_for_copy_engine();
    } else if (warp >= kWarps && elect_one()) {
      (warp == kWarps ? arguments.rows.map : arguments.columns.map).prefetch_descriptor();
    }
    if constexpr (Scheduler::kGrouped) {
      Scheduler::set_up(arguments.tiles, storage.table, arguments.epilogue.unscaled().out);
      usual = __syncthreads_and(usual);
    } else {
      __syncthreads();
    }
    const Scheduler scheduler(arguments.tiles, storage.table);
    if (arguments.plan.in_cluster()) cluster_arrive();
    if (warp < kWarps) {
      if constexpr (Config::kRegisters > 0) grow_registers<Config::kRegisters>();
      if constexpr (Math::kHasShortcut) {
        if (uniform(usual)) return consume<typename Math::Shortcut>(arguments, scheduler, pipeline, warp);
      }
      consume<Math>(arguments, scheduler, pipeline, warp);
    } else {
      if constexpr (Config::kRegisters > 0) shrink_registers<kProducerRegisters>();
      if (warp == kWarps && elect_one()) arguments.rows.produce(scheduler, pipeline, 0);
      if (warp == kWarps + 1 && elect_one()) arguments.columns.produce(scheduler, pipeline, Rows::kBytes);
      if constexpr (Config::kBlockScales) {
        if (warp == kWarps + 2) Scales::produce(scheduler, pipeline, arguments.epilogue, arguments.k);
      }
    }
  }
};
