// Drives BlockOutput alone. Each fragment is multiplied when it is asked for, straight from memory, so that
// even 512 columns need no registers. a is [kRows, kDepthBytes] and b is [kColumns, kDepthBytes].
template <class Math, class Warps, class Epilogue, int kRows, int kColumns, int kRoomBytes>
struct OutputHarness {
  struct Arguments {
    const u32 *a, *b;
    Epilogue epilogue;
  };
  using Output = BlockOutput<typename Math::Sum, kRows, kColumns, Warps, kRoomBytes>;
  static constexpr int kWords = 256 / 4;

  static __device__ __noinline__ Accumulator<typename Math::Sum> fragment(const u32* a, const u32* b, int i,
                                                                          int j) {
    a += (Warps::m() * Output::kWarpRows + 16 * i + lane_index() / 4) * kWords + lane_index() % 4;
    b += (8 * j + lane_index() / 4) * kWords + lane_index() % 4;
    typename Math::Sums sums = {};
    for (int k = 8 * Warps::k(); k < kWords; k += 8 * Warps::kK) {
      Math::multiply(sums, {a[k], a[k + 8 * kWords], a[k + 4], a[k + 8 * kWords + 4]}, {b[k], b[k + 4]});
    }
    return sums.widened();
  }

  static INLINE void run(const Arguments& arguments) {
    Output::template finish<Epilogue>(
        dynamic_shared_address(), 0, 1,
        [&](int i, int j) { return fragment(arguments.a, arguments.b, i, j); },
        [&](int row, int column, const auto& run) { arguments.epilogue.store(row, column, run, 8); });
  }
};
