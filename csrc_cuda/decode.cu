// out = a @ b.T + bias for at most 16 rows of a (tokens). The time is that of reading b once.
//
// One block per multiprocessor streams its share of b's rows through a ring in shared memory, in pieces long
// enough to use DRAM well (decode_schedule.cuh, decode_rings.cuh). Its warps split each chunk of K into
// slices. The tokens are mma's 16-row operand and the weights its 8-column one, which takes a loaded vector
// as it is. A warp keeps its slice of the activations in registers for a whole group of tiles, and loads the
// next chunk's meanwhile. After a group's last chunk the warps' sums meet in shared memory, and are added in
// a fixed order. Where N is too small to fill the chip, the blocks of a cluster split K as well
// (decode_cluster.cuh).
//
// Policies: Weights (formats.cuh) decodes b, Ring (decode_rings.cuh) loads it, Epilogue stores the result.
#include "decode_cluster.cuh"
#include "decode_rings.cuh"
#include "epilogue.cuh"
#include "mma.cuh"

template <class Weights, template <class, int, int> class Ring, class Epilogue, int kWarps, int kMaxChunk,
          int kTokens, int kGroupTiles>
struct Decode {
  struct Arguments {
    DecodeOperands operands;
    Epilogue epilogue;
    DecodePartition partition;
  };

  using Schedule = DecodeSchedule<Weights, kGroupTiles>;
  using Fragment = VectorFragment<kTokens>;

  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kHalves = kTileRows / 8;
  static constexpr int kSlice = kMaxChunk / kWarps;
  static constexpr int kStep = 4 * Weights::kPerVector;  // values of k in one vector for each lane of a quad
  static constexpr int kSteps = kSlice / kStep;
  static constexpr int kRuns = Weights::kPerVector / 8;
  static_assert(kSteps * kStep * kWarps == kMaxChunk, "warps take whole steps");
  static_assert(kThreads == 16 * kTileRows, "a thread finishes one result of each tile");

  // This lane's activations for one chunk: as they are loaded, and as mma takes them.
  struct Loaded {
    uint4 run[kSteps * kRuns][kTokens / 8];
  };
  struct Activations {
    Fragment run[kSteps * kRuns];
  };

  struct Sums {
    Accumulator<float> of[kGroupTiles][kHalves];
  };

  static INLINE int quad() { return lane_index() / 4; }

  // Where this lane's vector of a step starts within the chunk.
  static INLINE int k_in_chunk(int step) {
    return threadIdx.x / kWarpSize * kSlice + threadIdx.x % 4 * Weights::kPerVector + step * kStep;
  }

  static INLINE Loaded load_activations(const Schedule& schedule, int k) {
    const DecodeOperands& operands = schedule.operands;
    Loaded x = {};
#pragma unroll
    for (int t = 0; t < kTokens / 8; ++t) {
      const int token = 8 * t + quad();
      const int left = token < operands.m ? schedule.chunk_length(k) - k_in_chunk(0) : 0;
      const u16* from = operands.a + token * operands.a_stride + (k + k_in_chunk(0));
#pragma unroll
      for (int i = 0; i < kSteps * kRuns; ++i) {
        const int offset = i / kRuns * kStep + i % kRuns * 8;
        if (offset < left) x.run[i][t] = load_global(from + offset);
      }
    }
    return x;
  }

  static INLINE Activations arrange(const Loaded& loaded) {
    Activations x;
#pragma unroll
    for (int i = 0; i < kSteps * kRuns; ++i) x.run[i] = Fragment::from(loaded.run[i]);
    return x;
  }

  // Takes the next stage from the ring. Past the chunk's end it holds stale bytes, maybe NaN, so zeros stand
  // in. Past the tile's last row that row is read again, into sums that nobody stores. The pitch is 64 bytes
  // more than a multiple of 128, so the two quads that are served together use different banks.
  template <class Loader>
  static INLINE void multiply(Accumulator<float> (&sums)[kHalves], Loader& ring, int pitch, int rows,
                              int length, const Activations& x) {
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
    Accumulator<float> spare[kHalves] = {};
#pragma unroll
    for (int i = 0; i < kSteps * kRuns * kHalves; ++i) {
      const int run = i / kHalves, h = i % kHalves;
      const uint4 decoded = Weights::decode(weights[run / kRuns][h], run % kRuns);
      x.run[run].template multiply<typename Weights::Activation>(sums[h], spare[h], decoded);
    }
#pragma unroll
    for (int h = 0; h < kHalves; ++h) Fragment::collect(sums[h], spare[h]);
  }

  // The warps' accumulators lie in shared memory as they lay in registers. Thread i adds up float i of each.
  struct Partials {
    Accumulator<float> of[kGroupTiles][kWarps][kHalves][kWarpSize];

    static INLINE int token() {
      return Accumulator<float>::row(threadIdx.x / 4 % kWarpSize, threadIdx.x % 4);
    }
    static INLINE int row() {
      return threadIdx.x / 4 / kWarpSize * 8 + Accumulator<float>::column(threadIdx.x / 4, threadIdx.x % 4);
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

    INLINE float total(int tile) const {
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp)
        sum += reinterpret_cast<const float*>(of[tile][warp])[threadIdx.x];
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
    Ring<Schedule, kWarps, kSlice / Weights::kPerVector * kVectorBytes> ring(schedule);
    if (!ring.start()) return;

    Loaded next = load_activations(schedule, schedule.k_begin);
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
#pragma unroll
        for (int tile = 0; tile < kGroupTiles; ++tile) {
          const int rows = schedule.tile_rows(tile_start(tile));
          if (rows > 0) multiply(sums.of[tile], ring, partition.pitch, rows, schedule.chunk_length(k), x);
        }
      }

      partials.gather(sums, operands.m);
#pragma unroll
      for (int tile = 0; tile < kGroupTiles; ++tile) {
        if (finishes(tile)) {
          const int token = Partials::token(), row = tile_start(tile) + Partials::row();
          float total = partials.total(tile);
          if (tile > 0 || cluster.add_up(total)) epilogue.store(token, row, total, fetched[tile]);
        }
      }
    }
  }
};
