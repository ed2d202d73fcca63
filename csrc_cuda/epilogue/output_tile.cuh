// Sums pass through shared memory on their way out, to be added across warps and to leave in whole vectors.
//
// Each warp that splits K writes its fragments to a slice of its own. Then each thread reads one run of eight
// sums from every slice, 16 bytes at a time, and adds them in order.
#pragma once
#include "epilogue/gated.cuh"
#include "ptx/accumulator.cuh"
#include "ptx/cluster.cuh"
#include "ptx/sync.cuh"

// kSlices x kRows x kColumns sums of four bytes. With kTransposed, a fragment's rows become the tile's
// columns.
template <class Sum, int kSlices, int kRows, int kColumns, bool kTransposed = false>
struct OutputTile {
  static_assert(kColumns >= 16 && (kColumns & (kColumns - 1)) == 0 && kRows % 8 == 0,
                "the swizzle needs this");
  static constexpr int kSliceBytes = kRows * kColumns * 4, kBytes = kSlices * kSliceBytes;
  static constexpr int kRuns = kRows * kColumns / 8;

  u32 base;

  // Number the 16-byte vectors row by row, so that short rows share a 128-byte line. The low three bits then
  // choose the banks, and whatever bits vary among the lanes that are served together must be folded into
  // them:
  //   reads   bits 1 to 3, as a run is two vectors. So bit 3 flips bit 0.
  //   writes  bit 0, and two bits of the row. So those flip bits 1 and 2, unless one of them is bit 2 itself.
  static constexpr INLINE u32 offset(u32 row, u32 column) {
    constexpr u32 kRowStep = kColumns / 4 * (kTransposed ? 2 : 1);  // in vectors, between lanes' rows
    const u32 vector = (row * kColumns + column) / 4, rows = vector / kRowStep % 4;
    return (vector ^ (vector / 8 % 2) ^ (kRowStep == 4 ? rows & 2 : rows * 2)) * kVectorBytes +
           column % 4 * 4;
  }

  // For element e of a fragment whose own first row and column are those given.
  static constexpr INLINE u32 write_offset(int row, int column, int lane, int e) {
    row += Accumulator<Sum>::row(lane, e), column += Accumulator<Sum>::column(lane, e);
    return kTransposed ? offset(column, row) : offset(row, column);
  }

  static constexpr INLINE int run_row(u32 run) { return run / (kColumns / 8); }
  static constexpr INLINE int run_column(u32 run) { return run % (kColumns / 8) * 8; }
  static constexpr INLINE u32 read_offset(int run, int half) {
    return offset(run_row(run), run_column(run) + 4 * half);
  }

  // The i-th of the runs that make one run of the result: see epilogue/gated.cuh.
  template <class Epilogue>
  static constexpr INLINE u32 run_for(u32 result, int i) {
    constexpr u32 kSideRuns = kColumns / 8 / Epilogue::kSides;
    return Epilogue::kSides == 1 ? Epilogue::kSums * result + i
                                 : (result / kSideRuns * 2 + i) * kSideRuns + result % kSideRuns;
  }

  // Eight rows of a fragment: its first or second half.
  INLINE void write(int slice, int row, int column, const Accumulator<Sum>& sums, int half) const {
    const u32 first = bit_cast<u32>(sums.value[2 * half]), second = bit_cast<u32>(sums.value[2 * half + 1]);
    const auto address = [&](int e) {
      return base + slice * kSliceBytes + write_offset(row, column, lane_index(), e);
    };
    if (kTransposed) {
      store_shared(address(0), first), store_shared(address(1), second);
    } else {
      store_shared(address(0), uint2{first, second});
    }
  }

  // Adds a run of every slice to `total`. `load` takes an address to 16 bytes.
  template <class Load>
  INLINE void add_to(Run<Sum>& total, int run, Load load) const {
#pragma unroll
    for (int i = 0; i < 2 * kSlices; ++i) {
      const uint4 v = load(base + i / 2 * kSliceBytes + read_offset(run, i % 2));
      Sum* const to = total.value + i % 2 * 4;
      to[0] += bit_cast<Sum>(v.x), to[1] += bit_cast<Sum>(v.y), to[2] += bit_cast<Sum>(v.z),
          to[3] += bit_cast<Sum>(v.w);
    }
  }
};

// Warps count along N first, then M, then K.
template <int kAlongM, int kAlongN, int kAlongK>
struct WarpLayout {
  static constexpr int kM = kAlongM, kN = kAlongN, kK = kAlongK, kThreads = kM * kN * kK * kWarpSize;

  static INLINE int m() { return threadIdx.x / kWarpSize / kN % kM; }
  static INLINE int n() { return threadIdx.x / kWarpSize % kN; }
  static INLINE int k() { return kK == 1 ? 0 : threadIdx.x / kWarpSize / (kN * kM); }
};

// A block's kRows x kColumns results. Where they need more than kRoomBytes they go in several passes, each
// with some rows of every warp; but a pass has at least eight of each.
template <class Sum, int kRows, int kColumns, class Warps, int kRoomBytes>
struct BlockOutput {
  static constexpr int kWarpRows = kRows / Warps::kM, kWarpColumns = kColumns / Warps::kN;

  static constexpr INLINE int rows_that_fit(int rows) {
    return rows == 8 || Warps::kK * Warps::kM * rows * kColumns * 4 <= kRoomBytes ? rows
                                                                                  : rows_that_fit(rows / 2);
  }
  static constexpr int kPassRows = rows_that_fit(kWarpRows);
  using Tile = OutputTile<Sum, Warps::kK, Warps::kM * kPassRows, kColumns>;

  // By every thread, once the block has no other use for the memory at `base`. `fragment(i, j)` gives this
  // warp's sums from its row 16 i and column 8 j on, and `store(row, column, runs)` takes the totals as an
  // `Epilogue` wants them.
  // The `blocks` of a cluster add their tiles too, in order of rank, and share the runs.
  template <class Epilogue, class Fragment, class Store>
  static INLINE void finish(u32 base, int rank, int blocks, Fragment fragment, Store store) {
    const Tile tile{base};
    const bool alone = !kHasClusters || blocks == 1;
    const auto sync = [&] { alone ? __syncthreads() : sync_cluster(); };
#pragma unroll
    for (int pass = 0; pass < kWarpRows; pass += kPassRows) {
#pragma unroll
      for (int i = 0; i < kPassRows / 8 * (kWarpColumns / 8); ++i) {
        const int row = i / (kWarpColumns / 8) * 8, j = i % (kWarpColumns / 8);
        tile.write(Warps::k(), Warps::m() * kPassRows + row, Warps::n() * kWarpColumns + 8 * j,
                   fragment((pass + row) / 16, j), (pass + row) / 8 % 2);
      }
      sync();
#pragma unroll 1
      for (int result = (threadIdx.x / kWarpSize * blocks + rank) * kWarpSize + lane_index();
           result < Tile::kRuns / Epilogue::kSums; result += blocks * Warps::kThreads) {
        const auto run = [&](int i) { return Tile::template run_for<Epilogue>(result, i); };
        Run<Sum> totals[Epilogue::kSums] = {};
#pragma unroll
        for (int i = 0; i < Epilogue::kSums; ++i) {
          if (alone) {
            tile.add_to(totals[i], run(i), load_shared);
          } else {
#pragma unroll 2
            for (int other = 0; other < blocks; ++other)
              tile.add_to(totals[i], run(i), [&](u32 address) { return load_from_block(other, address); });
          }
        }
        const int row = Tile::run_row(run(0));
        store(row / kPassRows * kWarpRows + pass + row % kPassRows, Tile::run_column(run(0)), totals);
      }
      if (!alone || pass + kPassRows < kWarpRows) sync();  // no block may leave while another reads it
    }
  }
};
