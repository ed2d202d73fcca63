// out = a @ b.T + bias for at most 16 rows of a (tokens). The time is that of reading b once.
//
// One block per multiprocessor streams its share of b's rows through a ring in shared memory, in pieces long
// enough to use DRAM well (decode/schedule.cuh, decode/rings.cuh). Its warps split each chunk of K into
// slices. The tokens are mma's 16-row operand and the weights its 8-column one, which takes a loaded vector
// as it is. A warp keeps its slice of the activations in registers for a whole group of tiles, and loads the
// next chunk's meanwhile. After a group's last chunk the warps' sums meet in shared memory, and are added in
// a fixed order. Where N is too small to fill the chip, the blocks of a cluster split K as well
// (decode/cluster.cuh).
//
// Policies: A and B (formats/decoders.cuh) decode the operands, Scales (decode/scales.cuh) has the scales
// that change along K, Ring (decode/rings.cuh) loads b, and Epilogue stores the result.
#include "decode/cluster.cuh"
#include "decode/rings.cuh"
#include "decode/scales.cuh"
#include "formats/decoders.cuh"
#include "ptx/mma.cuh"

template <class A, class B, template <int, int> class ScalesOf, template <class, int, int> class Ring,
          class Epilogue, int kWarps, int kMaxChunk, int kTokens, int kGroupTiles>
struct Decode {
  struct Arguments {
    DecodeOperands operands;
    Epilogue epilogue;
    DecodePartition partition;
  };

  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kHalves = kTileRows / 8;
  static constexpr int kSlice = kMaxChunk / kWarps;
  static constexpr int kStep = 4 * B::kPerVector;  // values of k in one vector for each lane of a quad
  static constexpr int kSteps = kSlice / kStep;
  static constexpr int kLoads = B::kPerVector / A::kPerVector;  // vectors of a for one of b
  static constexpr int kRuns = kLoads * A::kRuns;
  static_assert(kSteps * kStep * kWarps == kMaxChunk, "warps take whole steps");
  static_assert(kThreads == 16 * kTileRows, "a thread finishes one result of each tile");

  using Schedule = DecodeSchedule<B, kGroupTiles>;
  using Fragment = VectorFragment<kTokens>;
  using Scales = ScalesOf<kGroupTiles, kSteps>;
  using Sum = typename B::To::Sum;
  using TileSums = Accumulator<Sum>[kHalves];

  // This lane's activations for one chunk: as they are loaded, and as mma takes them.
  struct Loaded {
    uint4 vector[kSteps * kLoads][kTokens / 8];
  };
  struct Activations {
    Fragment run[kSteps * kRuns];
  };

  struct Sums {
    TileSums of[kGroupTiles];
  };

  static INLINE int quad() { return lane_index() / 4; }

  // Where this lane's vector of a step starts within the chunk.
  static INLINE int k_in_chunk(int step) {
    return threadIdx.x / kWarpSize * kSlice + threadIdx.x % 4 * B::kPerVector + step * kStep;
  }

  static INLINE Loaded load_activations(const Schedule& schedule, int k) {
    const DecodeOperands& operands = schedule.operands;
    Loaded x = {};
#pragma unroll
    for (int t = 0; t < kTokens / 8; ++t) {
      const int token = 8 * t + quad();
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
  static INLINE Scales visit_scales(const Arguments& arguments, const Schedule& schedule, int group, int k,
                                    Visit visit) {
    Scales scales = {};
    scales.for_each(arguments.epilogue, schedule, group, k + k_in_chunk(0),
                    schedule.chunk_length(k) - k_in_chunk(0), visit);
    return scales;
  }

  template <bool kUsualScales>
  static INLINE void multiply(TileSums& sums, const Activations& x, const uint4 (&weights)[kSteps][kHalves],
                              const Scales& scales, int tile) {
    TileSums spare = {};
#pragma unroll
    for (int i = 0; i < kSteps * kRuns * kHalves; ++i) {
      const int run = i / kHalves, h = i % kHalves, step = run / kRuns, part = run % kRuns * B::kRuns / kRuns;
      uint4 decoded = weights[step][h];
      if constexpr (B::kIsMx) {
        decoded = B::template quick_run<kUsualScales>(decoded, part, scales.of[tile][step][h]);
      } else {
        decoded = B::decode(decoded).of[part];
      }
      x.run[run].template multiply<typename B::To>(sums[h], spare[h], decoded);
    }
#pragma unroll
    for (int h = 0; h < kHalves; ++h) Fragment::collect(sums[h], spare[h]);
  }

  // Takes the next stage from the ring. Past the chunk's end it holds stale bytes, maybe NaN, so zeros stand
  // in. Past the tile's last row that row is read again, into sums that nobody stores. The pitch is 64 bytes
  // more than a multiple of 128, so the two quads that are served together use different banks.
  template <class Loader>
  static INLINE void take_stage(TileSums& sums, Loader& ring, int pitch, int rows, int length,
                                const Activations& x, const Scales& scales, int tile) {
    const int left = length - k_in_chunk(0);
    u32 offsets[kHalves], evidence = 0;
    uint4 weights[kSteps][kHalves] = {};
#pragma unroll
    for (int h = 0; h < kHalves; ++h) {
      offsets[h] = min(8 * h + quad(), rows - 1) * pitch + Schedule::bytes_of(k_in_chunk(0));
    }
    const u32 stage = ring.acquire();
#pragma unroll
    for (int i = 0; i < kSteps * kHalves; ++i) {
      const int step = i / kHalves, h = i % kHalves;
      if (step * kStep < left) weights[step][h] = load_shared(stage + offsets[h] + step * 4 * kVectorBytes);
      evidence |= weights[step][h].x;
    }
    ring.release(evidence);
    if constexpr (Scales::kOnSums) {
      TileSums block = {};
      multiply<false>(block, x, weights, scales, tile);
#pragma unroll
      for (int i = 0; i < 4 * kHalves; ++i)
        sums[i / 4].value[i % 4] += block[i / 4].value[i % 4] * scales.of(tile, i / 4, i % 4);
    } else if (B::kIsMx && scales.are_usual(tile)) {
      multiply<true>(sums, x, weights, scales, tile);
    } else {
      multiply<false>(sums, x, weights, scales, tile);
    }
  }

  // The warps' accumulators lie in shared memory as they lay in registers. Thread i adds up sum i of each.
  struct Partials {
    Accumulator<Sum> of[kGroupTiles][kWarps][kHalves][kWarpSize];

    static INLINE int token() { return Accumulator<Sum>::row(threadIdx.x / 4 % kWarpSize, threadIdx.x % 4); }
    static INLINE int row() {
      return threadIdx.x / 4 / kWarpSize * 8 + Accumulator<Sum>::column(threadIdx.x / 4, threadIdx.x % 4);
    }

    INLINE void gather(const Sums& sums, int tokens) {
      sync_threads<kThreads>();  // the previous group's have been read
#pragma unroll
      for (int i = 0; i < kGroupTiles * kHalves; ++i) {
        const int tile = i / kHalves, h = i % kHalves;
        if (quad() < tokens) of[tile][threadIdx.x / kWarpSize][h][lane_index()] = sums.of[tile][h];
      }
      sync_threads<kThreads>();
    }

    INLINE Sum total(int tile) const {
      Sum sum = 0;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp)
        sum += reinterpret_cast<const Sum*>(of[tile][warp])[threadIdx.x];
      return sum;
    }
  };

  static INLINE void run(const Arguments& arguments) {
    __shared__ Partials partials;
    const DecodeOperands& operands = arguments.operands;
    const DecodePartition& partition = arguments.partition;
    const Epilogue& epilogue = arguments.epilogue;
    const Schedule schedule(operands, partition);
    const ClusterSum<Schedule, kThreads> cluster(schedule);
    Ring<Schedule, kWarps, kSlice / B::kPerVector * kVectorBytes> ring(schedule);
    const auto prefetch = [](u32&, const Scale& scale, int row, int block) {
      if (scale.data) prefetch_to_l2(scale.address(row, block));
    };
    if (!ring.start([&] { visit_scales(arguments, schedule, schedule.begin, schedule.k_begin, prefetch); }))
      return;

    Loaded next = load_activations(schedule, schedule.k_begin);
    Scales next_scales = visit_scales(arguments, schedule, schedule.begin, schedule.k_begin, Scales::load);
    cluster.start();
    for (int group = schedule.begin; group < schedule.end; group += schedule.group_rows()) {
      const auto tile_start = [&](int tile) { return group + tile * partition.tile_rows; };
      const auto finishes = [&](int tile) {
        return Partials::token() < operands.m && Partials::row() < schedule.tile_rows(tile_start(tile));
      };
      typename Epilogue::Fetched fetched[kGroupTiles];
#pragma unroll
      for (int tile = 0; tile < kGroupTiles; ++tile) {
        if (finishes(tile))
          fetched[tile] = epilogue.fetch(Partials::token(), tile_start(tile) + Partials::row());
      }

      Sums sums = {};
      for (int k = schedule.k_begin; k < schedule.k_end; k += partition.chunk) {
        const bool last_chunk = k + partition.chunk >= schedule.k_end;
        const Activations x = arrange(next);
        if (!last_chunk || (k > schedule.k_begin && tile_start(kGroupTiles) < schedule.end)) {
          next = load_activations(schedule, last_chunk ? schedule.k_begin : k + partition.chunk);
        }
        const Scales scales = next_scales;
        next_scales = visit_scales(arguments, schedule, last_chunk ? tile_start(kGroupTiles) : group,
                                   last_chunk ? schedule.k_begin : k + partition.chunk, Scales::load);
#pragma unroll
        for (int tile = 0; tile < kGroupTiles; ++tile) {
          const int rows = schedule.tile_rows(tile_start(tile));
          if (rows > 0)
            take_stage(sums.of[tile], ring, partition.pitch, rows, schedule.chunk_length(k), x, scales, tile);
        }
      }

      partials.gather(sums, operands.m);
#pragma unroll
      for (int tile = 0; tile < kGroupTiles; ++tile) {
        if (finishes(tile)) {
          const int token = Partials::token(), row = tile_start(tile) + Partials::row();
          Sum total = partials.total(tile);
          if (tile > 0 || cluster.add_up(total)) epilogue.store(token, row, total, fetched[tile]);
        }
      }
    }
  }
};
