// GEMM for the decode phase: out = a @ b.T + bias for at most 16 tokens. The time is that of reading b once.
//
// One block (CTA) on each SM streams its rows of b through a ring in shared memory, in pieces long enough to
// use DRAM well (decode/schedule.cuh, decode/rings.cuh). Its warps split each chunk of K into slices. The
// tokens are mma's 16-row operand and the weights its 8-column one, which takes a loaded vector as it is. A
// warp keeps its slice of the activations in registers for a whole band of tiles, and loads the next chunk's
// meanwhile. After a band's last chunk the warps' accumulators meet in shared memory, and are added in a
// fixed order (decode/partials.cuh). Where N is too small to fill the GPU, the blocks of a cluster split K as
// well (decode/cluster.cuh).
//
// Config (kernels/decode.py):
//   A, B         the operands' decoders (formats/decoder.cuh). With a crossed B, A is a `Stored` type.
//   Epilogue     stores the result
//   kTma         whether TMA fills the ring, or else cp.async
//   kWarps       that multiply
//   kTokens      8 or 16
//   kMaxChunk    values of K
//   kBandTiles   tiles in a band
#include "decode/cluster.cuh"
#include "decode/partials.cuh"
#include "decode/rings.cuh"
#include "decode/scales.cuh"
#include "formats/all.cuh"
#include "ptx/mma.cuh"

template <class Config>
struct Decode {
  using B = typename Config::B;
  using A = Either<B::kCrossed, Crossed<typename Config::A::To, typename B::To>, typename Config::A>;
  using Epilogue = typename Config::Epilogue;
  static constexpr int kWarps = Config::kWarps, kTokens = Config::kTokens, kBandTiles = Config::kBandTiles;

  struct Arguments {
    DecodeOperands operands;
    Epilogue epilogue;
    DecodePartition partition;
  };

  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kSlice = Config::kMaxChunk / kWarps;
  static constexpr int kSliceBytes = kSlice / B::kPerVector * kVectorBytes;
  static constexpr int kStep = 4 * B::kPerVector;  // values of K in one vector for each lane of a quad
  static constexpr int kSteps = kSlice / kStep;
  static constexpr int kLoads = B::kPerVector / A::kPerVector;  // vectors of a for one of b
  static constexpr int kRuns = kLoads * A::kRuns;
  static_assert(kSteps * kStep * kWarps == Config::kMaxChunk, "warps take whole steps");

  using Schedule = DecodeSchedule<B, kBandTiles, Epilogue::kSums>;
  using Ring = Either<Config::kTma, TmaRing<Schedule, kWarps>, CpAsyncRing<Schedule, kSliceBytes>>;
  using Fragment = VectorFragment<kTokens>;
  using Scales = ChunkScales<A, B, kBandTiles, kSteps>;
  using Sum = typename B::To::Sum;
  using TileSums = Accumulator<Sum>[kTileHalves];
  using Partials = WarpPartials<Sum, kBandTiles, kWarps>;

  // This lane's activations for one chunk: as they are loaded, and as mma takes them.
  struct Loaded {
    uint4 vector[kSteps * kLoads][kTokens / 8];
  };
  struct Activations {
    Fragment run[kSteps * kRuns];
  };

  // Where this lane's vector of a step starts within the chunk.
  static INLINE int k_in_chunk(int step) {
    return threadIdx.x / kWarpSize * kSlice + threadIdx.x % 4 * B::kPerVector + step * kStep;
  }

  static INLINE Loaded load_activations(const Schedule& schedule, int k) {
    const DecodeOperands& operands = schedule.operands;
    Loaded x = {};
#pragma unroll
    for (int t = 0; t < kTokens / 8; ++t) {
      const int token = 8 * t + quad_index();
      const int left = token < operands.m ? schedule.chunk_length(k) - k_in_chunk(0) : 0;
      const char* from =
          operands.a + token * operands.a_stride + u32(k + k_in_chunk(0)) / A::kPerVector * kVectorBytes;
#pragma unroll
      for (int i = 0; i < kSteps * kLoads; ++i) {
        const int offset = i / kLoads * kStep + i % kLoads * A::kPerVector;
        if (offset < left) x.vector[i][t] = load_global(from + offset / A::kPerVector * kVectorBytes);
      }
    }
    return x;
  }

  static INLINE Activations arrange(const Loaded& loaded) {
    Activations x;
#pragma unroll
    for (int i = 0; i < kSteps * kRuns; ++i) {
      uint4 rows[kTokens / 8];
#pragma unroll
      for (int t = 0; t < kTokens / 8; ++t)
        rows[t] = A::decode(loaded.vector[i / A::kRuns][t]).of[i % A::kRuns];
      x.run[i] = Fragment::from(rows);
    }
    return x;
  }

  template <class Visit>
  static INLINE Scales visit_scales(const Arguments& arguments, const Schedule& schedule, int band, int k,
                                    Visit visit) {
    Scales scales = {};
    scales.for_each(arguments.epilogue, schedule, band, k + k_in_chunk(0),
                    schedule.chunk_length(k) - k_in_chunk(0), visit);
    return scales;
  }

  static INLINE Scales load_scales(const Arguments& arguments, const Schedule& schedule, int band, int k) {
    return visit_scales(arguments, schedule, band, k,
                        [](auto decoder, GroupScales& to, const auto& scale, int row, int group) {
                          to = decoder.load_scales(scale, row, group);
                        });
  }

  static INLINE void prefetch_first_scales(const Arguments& arguments, const Schedule& schedule) {
    visit_scales(arguments, schedule, schedule.begin, schedule.k_begin,
                 [](auto, GroupScales&, const Scale& scale, int row, int group) {
                   if (scale.data) prefetch_to_l2(scale.address(row, group));
                 });
  }

  template <bool kUsual>
  static INLINE void multiply(TileSums& sums, const Activations& x,
                              const uint4 (&weights)[kSteps][kTileHalves], const Scales& scales, int tile) {
    TileSums spare = {};
#pragma unroll
    for (int i = 0; i < kSteps * kRuns * kTileHalves; ++i) {
      const int run = i / kTileHalves, h = i % kTileHalves, step = run / kRuns,
                part = run % kRuns * B::kRuns / kRuns;
      const uint4 decoded =
          B::template quick_run<kUsual>(weights[step][h], part, scales.of_vector(tile, step, h));
      x.run[run].template multiply<typename B::To>(sums[h], spare[h], decoded);
    }
#pragma unroll
    for (int h = 0; h < kTileHalves; ++h) Fragment::collect(sums[h], spare[h]);
  }

  // Takes the next stage from the ring. Past the chunk's end it holds stale bytes, maybe NaN, so zeros stand
  // in. Past the tile's last row that row is read again, into sums that nobody stores. The pitch is 64 bytes
  // more than a multiple of 128, so the two quads that are served together use different banks.
  static INLINE void take_stage(TileSums& sums, Ring& ring, int pitch, int rows, int length,
                                const Activations& x, const Scales& scales, int tile) {
    const int left = length - k_in_chunk(0);
    u32 offsets[kTileHalves], evidence = 0;
    uint4 weights[kSteps][kTileHalves] = {};
#pragma unroll
    for (int h = 0; h < kTileHalves; ++h) {
      offsets[h] = min(8 * h + quad_index(), rows - 1) * pitch + Schedule::bytes_of(k_in_chunk(0));
    }
    const u32 stage = ring.acquire();
#pragma unroll
    for (int i = 0; i < kSteps * kTileHalves; ++i) {
      const int step = i / kTileHalves, h = i % kTileHalves;
      if (step * kStep < left) weights[step][h] = load_shared(stage + offsets[h] + step * 4 * kVectorBytes);
      evidence |= weights[step][h].x;
    }
    ring.release(evidence);
    if constexpr (Scales::kOnAccumulators) {
      TileSums group = {};
      multiply<false>(group, x, weights, scales, tile);
#pragma unroll
      for (int i = 0; i < 4 * kTileHalves; ++i)
        sums[i / 4].value[i % 4] += group[i / 4].value[i % 4] * scales.factor(tile, i / 4, i % 4);
    } else if (B::kHasShortcut && scales.are_usual(tile)) {
      multiply<true>(sums, x, weights, scales, tile);
    } else {
      multiply<false>(sums, x, weights, scales, tile);
    }
  }

  static INLINE void run(const Arguments& arguments) {
    __shared__ Partials partials;
    const DecodeOperands& operands = arguments.operands;
    const DecodePartition& partition = arguments.partition;
    const Epilogue& epilogue = arguments.epilogue;
    const Schedule schedule(operands, partition);
    const ClusterSum<Schedule, kThreads> cluster(schedule);
    Ring ring(schedule);
    if (!ring.start([&] { prefetch_first_scales(arguments, schedule); })) return;

    Loaded next = load_activations(schedule, schedule.k_begin);
    Scales next_scales = load_scales(arguments, schedule, schedule.begin, schedule.k_begin);
    cluster.start();
    for (int band = schedule.begin; band < schedule.end; band += schedule.band_rows()) {
      const auto tile_start = [&](int tile) { return band + tile * partition.tile_rows; };
      const auto finishes = [&](int tile) {
        return Partials::token() < operands.m && Partials::row() < schedule.tile_rows(tile_start(tile));
      };
      typename Epilogue::Fetched fetched[kBandTiles];
#pragma unroll
      for (int tile = 0; tile < kBandTiles; ++tile) {
        if (finishes(tile))
          fetched[tile] = epilogue.fetch(Partials::token(), tile_start(tile) + Partials::row());
      }

      TileSums sums[kBandTiles] = {};
      for (int k = schedule.k_begin; k < schedule.k_end; k += partition.chunk) {
        const bool last_chunk = k + partition.chunk >= schedule.k_end;
        const Activations x = arrange(next);
        if (!last_chunk || (k > schedule.k_begin && tile_start(kBandTiles) < schedule.end)) {
          next = load_activations(schedule, last_chunk ? schedule.k_begin : k + partition.chunk);
        }
        const Scales scales = next_scales;
        next_scales = load_scales(arguments, schedule, last_chunk ? tile_start(kBandTiles) : band,
                                  last_chunk ? schedule.k_begin : k + partition.chunk);
#pragma unroll
        for (int tile = 0; tile < kBandTiles; ++tile) {
          const int rows = schedule.tile_rows(tile_start(tile));
          if (rows > 0)
            take_stage(sums[tile], ring, partition.pitch, rows, schedule.chunk_length(k), x, scales, tile);
        }
      }

      partials.gather(sums, operands.m);
#pragma unroll
      for (int tile = 0; tile < kBandTiles; ++tile) {
        if (finishes(tile)) {
          const int token = Partials::token(), row = tile_start(tile) + Partials::row();
          Sum total = partials.total(tile);
          if (tile > 0 || cluster.add_up(total)) epilogue.store(token, row, total, fetched[tile]);
        }
      }
    }
  }
};
