// out = a @ b.T + bias for at most 16 rows of a (tokens). The time is that of reading b once.
//
// One block per multiprocessor streams its share of b's rows through a ring in shared memory, in pieces long
// enough to use DRAM well (decode_schedule.cuh, decode_rings.cuh). Its warps split each chunk of K into
// slices. The weights are mma's 16-row operand and the tokens its 8-column one. A warp keeps its slice of the
// activations in registers for a whole group of tiles, and loads the next chunk's meanwhile, so that little
// else competes with the weights for L2. After a tile's last chunk the warps' sums meet in shared memory, and
// are added in a fixed order.
//
// Policies: Weights (formats.cuh) decodes b, Ring (decode_rings.cuh) loads it, Epilogue stores the result.
#include "decode_rings.cuh"
#include "epilogue.cuh"
#include "mma.cuh"

template <class Weights, template <class, int, int> class Ring, class Epilogue, int kWarps, int kMaxChunk,
          int kTokenTiles, int kGroupTiles>
struct Decode {
  struct Arguments {
    DecodeOperands operands;
    Epilogue epilogue;
    DecodePartition partition;
  };

  using Schedule = DecodeSchedule<Weights, kGroupTiles>;
  using Sums = Accumulator16x8[kTokenTiles];

  static constexpr int kTokens = 8 * kTokenTiles;
  static constexpr int kSlice = kMaxChunk / kWarps;
  static constexpr int kStep = 4 * Weights::kPerVector;  // values of k in one vector for each lane of a quad
  static constexpr int kSteps = kSlice / kStep;
  static constexpr int kRuns = Weights::kPerVector / 8;
  static_assert(kSteps * kStep * kWarps == kMaxChunk, "warps take whole steps");
  static_assert(kTokens * kTileRows <= kWarps * kWarpSize, "a thread finishes at most one result of a tile");

  // This lane's activations for one chunk.
  struct Activations {
    uint4 run[kTokenTiles][kSteps][kRuns];
  };

  static INLINE int quad() { return threadIdx.x % kWarpSize / 4; }

  // Where this lane's vector of a step starts within the chunk.
  static INLINE int k_in_chunk(int step) {
    return threadIdx.x / kWarpSize * kSlice + step * kStep + threadIdx.x % 4 * Weights::kPerVector;
  }

  static INLINE Activations load_activations(const Schedule& schedule, int k) {
    const DecodeOperands& operands = schedule.operands;
    Activations x = {};
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
      const int token = 8 * t + quad();
      const int length = token < operands.m ? schedule.chunk_length(k) : 0;
      const u16* from = operands.a + token * operands.a_stride + k;
#pragma unroll
      for (int i = 0; i < kSteps * kRuns; ++i) {
        const int step = i / kRuns, run = i % kRuns;
        if (k_in_chunk(step) < length) x.run[t][step][run] = load_global(from + k_in_chunk(step) + 8 * run);
      }
    }
    return x;
  }

  // Past the chunk's end a stage holds stale bytes, maybe NaN, so zeros stand in. Past the tile's last row
  // that row is read again, into sums that nobody stores. The pitch is 64 bytes more than a multiple of 128,
  // so the two quads that are served together use different banks.
  static INLINE void multiply(Sums& sums, u32 stage, int pitch, int rows, int length, const Activations& x) {
    const u32 upper_row = stage + min(quad(), rows - 1) * pitch;
    const u32 lower_row = stage + min(quad() + 8, rows - 1) * pitch;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint4 upper = {}, lower = {};
      if (k_in_chunk(step) < length) {
        upper = load_shared(upper_row + Schedule::bytes_of(k_in_chunk(step)));
        lower = load_shared(lower_row + Schedule::bytes_of(k_in_chunk(step)));
      }
#pragma unroll
      for (int i = 0; i < kRuns * kTokenTiles; ++i) {
        const int run = i / kTokenTiles, t = i % kTokenTiles;
        mma_m16n8k32<typename Weights::Activation>(sums[t], Weights::decode(upper, run),
                                                   Weights::decode(lower, run), x.run[t][step][run]);
      }
    }
  }

  // The sum over all warps for one token and one row of the tile. Every warp must call it.
  static INLINE float reduce(const Sums& sums, int token, int row) {
    // 20 floats a token put the four places of a quad 8 banks apart.
    __shared__ float partial[kWarps][kTokens][kTileRows + 4];
    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    sync_threads<kWarps * kWarpSize>();  // the previous tile's have been read
#pragma unroll
    for (int i = 0; i < 4 * kTokenTiles; ++i) {
      const int t = i / 4, e = i % 4;
      partial[warp][8 * t + Accumulator16x8::column(lane, e)][Accumulator16x8::row(lane, e)] =
          sums[t].value[e];
    }
    sync_threads<kWarps * kWarpSize>();
    float total = 0;
    if (token < kTokens) {
#pragma unroll
      for (int w = 0; w < kWarps; ++w) total += partial[w][token][row];
    }
    return total;
  }

  static INLINE void run(const Arguments& arguments) {
    const auto& [operands, epilogue, partition] = arguments;
    const Schedule schedule(operands, partition);
    Ring<Schedule, kWarps, kSlice / Weights::kPerVector * kVectorBytes> ring(schedule);
    if (!ring.start()) return;

    const int token = threadIdx.x / kTileRows, row_in_tile = threadIdx.x % kTileRows;  // this thread's result
    Activations next = load_activations(schedule, 0);
    for (int group = schedule.begin; group < schedule.end; group += schedule.group_rows()) {
      Sums sums[kGroupTiles] = {};
      for (int k = 0; k < operands.k; k += partition.chunk) {
        const bool last_chunk = k + partition.chunk >= operands.k;
        const Activations x = next;
        if (!last_chunk || (k > 0 && group + schedule.group_rows() < schedule.end)) {
          next = load_activations(schedule, last_chunk ? 0 : k + partition.chunk);
        }
#pragma unroll
        for (int tile = 0; tile < kGroupTiles; ++tile) {
          const int row = group + tile * partition.tile_rows, rows = schedule.tile_rows(row);
          if (rows <= 0) break;
          const bool stores = last_chunk && token < operands.m && row_in_tile < rows;
          typename Epilogue::Fetched fetched;
          if (stores) fetched = epilogue.fetch(token, row + row_in_tile);

          multiply(sums[tile], ring.acquire(), partition.pitch, rows, schedule.chunk_length(k), x);
          ring.release();

          if (last_chunk) {
            const float total = reduce(sums[tile], token, row_in_tile);
            if (stores) epilogue.store(token, row + row_in_tile, total, fetched);
          }
        }
      }
    }
  }
};
