// Enumerates shared-memory addresses at compile time, through the functions that the kernels use.
//
// The hardware serves 128 bytes at a time: 32 lanes of 4 bytes, 16 of 8, or 8 of 16. Those must use all 32
// banks.
template <int kBytes, class Address>
constexpr __device__ bool conflict_free(Address address) {
  for (int first = 0; first < kWarpSize; first += 128 / kBytes) {
    u32 banks = 0;
    for (int lane = first; lane < first + 128 / kBytes; ++lane) {
      banks |= ((1u << kBytes / 4) - 1) << address(lane) / 4 % 32;
    }
    if (banks != ~0u) return false;
  }
  return true;
}

template <int kColumns, bool kTransposed>
constexpr __device__ bool output_tile_is_conflict_free() {
  using Tile = OutputTile<float, 1, 16, kColumns, kTransposed>;
  bool free = true;
  for (int i = 0; i < 2 * kColumns / 8; ++i) {
    const int row = i % 2 * 8, column = i / 2 * 8;
    for (int e = 0; e < 1 + kTransposed; ++e) {
      free &= conflict_free<kTransposed ? 4 : 8>([&](int lane) {
        return kTransposed ? Tile::write_offset(column, row, lane, e)
                           : Tile::write_offset(row, column, lane, e);
      });
    }
  }
  for (int i = 0; i < 2 * Tile::kRuns / kWarpSize; ++i) {
    free &= conflict_free<16>([&](int lane) { return Tile::read_offset(i / 2 * kWarpSize + lane, i % 2); });
  }
  return free;
}

template <int kLineBytes>
constexpr __device__ bool operand_tile_is_conflict_free() {
  using Lines = SwizzledLines<64, kLineBytes>;
  bool free = true;
  for (int i = 0; i < 2 * Lines::kVectors; ++i) {
    free &= conflict_free<16>([&](int lane) { return Lines::offset(i % 2 * 32 + lane, i / 2); });
    free &= conflict_free<16>([&](int lane) {
      return Lines::offset((32 * i + lane) / Lines::kVectors, (32 * i + lane) % Lines::kVectors);
    });
  }
  return free;
}

template <bool kFree>
struct Checked {
  static_assert(kFree, "bank conflict");
  struct Arguments {
    int unused;
  };
  static INLINE void run(const Arguments&) {}
};
