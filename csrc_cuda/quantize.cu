// Quantises a matrix, to the bytes of gemmcore/_codec.py.
//
// The values that share a scale are a region, and a team of threads takes each: some lanes of a warp, a
// block, or the whole grid. A team reads its region twice, 8 values to a thread at a time: for the largest
// magnitude, and to encode.
//
// Policies: an Encoder chooses the scale and stores the values.
#include "epilogue.cuh"
#include "sync.cuh"

constexpr u32 kInfinityBits = 0x7f800000;

// Rounds a magnitude to the nearest of a small float's, ties to even. Adding a large power of two pushes the
// unwanted bits off the end.
template <int kMantissaBits, int kBias>
struct SmallFloat {
  static INLINE float rounded(float magnitude) {
    const u32 exponent = max(__float_as_uint(magnitude) & kInfinityBits, 128u - kBias << 23);
    const float large = __uint_as_float(exponent + (23 - kMantissaBits << 23));
    return __fadd_rn(__fadd_rn(magnitude, large), -large);
  }
  static INLINE u32 code(float magnitude) {
    return __float_as_uint(rounded(magnitude) * __uint_as_float(kBias << 23)) >> 23 - kMantissaBits;
  }
};

struct Destination {
  char* data;
  void* scales;
  u32 rounding_carry;  // for MXFP4
};

// What FP8 and int8 share. The scale is rounded to the input's format, as torchao rounds it.
template <class Format>
struct ByteEncoder {
  float scale;

  INLINE ByteEncoder(u32 largest_bits, ElementFormat input, const Destination&) {
    const float exact = __uint_as_float(largest_bits) / Format::kRange;
    const float narrow = input == ElementFormat::kFp16   ? Fp16::to_float(Fp16::round(exact))
                         : input == ElementFormat::kBf16 ? Bf16::to_float(Bf16::round(exact))
                                                         : exact;
    scale = largest_bits < kInfinityBits ? Format::usable(narrow, exact) : __uint_as_float(0x7fc00000);
  }

  INLINE void store_scale(const Destination& to, i64 region) const {
    static_cast<float*>(to.scales)[region] = scale;
  }

  INLINE void store(const Destination& to, i64 index, const Run<float>& run, int count) const {
    u64 bytes = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) bytes |= u64(scale == scale ? Format::code(run.value[i], scale) : 0) << 8 * i;
    if (count >= 8 && index % 8 == 0) {
      *reinterpret_cast<u64*>(to.data + index) = bytes;
    } else {
      for (int i = 0; i < min(count, 8); ++i) to.data[index + i] = bytes >> 8 * i;
    }
  }
};

template <bool kFnuz>
struct ToE4m3 {
  static constexpr float kRange = kFnuz ? 240 : 448;

  static INLINE float usable(float narrow, float exact) {
    return narrow > 0 ? narrow : exact > 0 ? exact : 1;
  }
  static INLINE u32 code(float value, float scale) {
    const u32 magnitude = SmallFloat<3, 7 + kFnuz>::code(fminf(fabsf(value) / scale, kRange));
    return kFnuz && !magnitude ? 0 : magnitude | __float_as_uint(value) >> 31 << 7;
  }
};

struct ToInt8 {
  static constexpr float kRange = 127.5;

  static INLINE float usable(float narrow, float) { return fmaxf(narrow, 0x1p-23f); }
  static INLINE u32 code(float value, float scale) { return Int8::round(value * (1 / scale)); }
};

// With kAsBf16 it stores no codes and no scales, but what `FromMxfp4<Bf16>` would make of them.
template <bool kAsBf16>
struct MxEncoder {
  using E2m1 = SmallFloat<1, 1>;
  u32 scale;

  INLINE MxEncoder(u32 largest_bits, ElementFormat, const Destination& to)
      : scale(largest_bits < kInfinityBits ? max(largest_bits + to.rounding_carry >> 23, 2u) - 2 : 255) {}

  INLINE void store_scale(const Destination& to, i64 region) const {
    if (!kAsBf16) static_cast<char*>(to.scales)[region] = scale;
  }

  INLINE void store(const Destination& to, i64 index, const Run<float>& run, int /*count*/) const {
    const auto magnitude = [&](int i) {
      return fminf(fabsf(run.value[i]) * __uint_as_float(254 - scale << 23), 6);
    };
    if constexpr (kAsBf16) {
      const auto value = [&](int i) {
        return copysignf(E2m1::rounded(magnitude(i)), run.value[i]) / 4 * E8m0::to_float(scale);
      };
      const auto pair = [&](int i) { return Bf16::round(value(i), value(i + 1)); };
      *reinterpret_cast<uint4*>(to.data + 2 * index) = {pair(0), pair(2), pair(4), pair(6)};
    } else {
      u32 word = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i)
        word |= (E2m1::code(magnitude(i)) | __float_as_uint(run.value[i]) >> 31 << 3) << 4 * i;
      *reinterpret_cast<u32*>(to.data + index / 2) = scale == 255 ? 0 : word;
    }
  }
};

template <class Encoder, int kThreads>
struct Quantize {
  struct Arguments {
    Matrix x;
    i64 batch_stride;  // bytes
    Destination to;
    u32* meeting;  // where the team is the grid: two zeros, for the largest magnitude and the arrivals
    i64 regions;
    int rows, k, region_rows, region_k;
    int team;  // threads: a power of two up to a warp's, or a block's, or the grid's
  };

  // Zeros stand in for what lies past `count`.
  static INLINE Run<float> load(const Matrix& x, int row, int column, int count) {
    const int bytes = x.is_wide() ? 4 : 2;
    const char* const from = x.data + (row * x.row_stride + column * x.column_stride) * bytes;
    u32 bits[8] = {};
    if (count < 8 || x.column_stride != 1 || u64(from) % kVectorBytes) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const char* const element = from + i * x.column_stride * bytes;
        if (i < count) bits[i] = x.is_wide() ? load_element<4>(element) : load_element<2>(element);
      }
    } else if (x.is_wide()) {
      const uint4 both[2] = {load_global(from), load_global(from + kVectorBytes)};
      memcpy(bits, both, sizeof bits);
    } else {
      const uint4 v = load_global(from);
      const u32 pairs[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) bits[i] = pairs[i / 2] >> i % 2 * 16;
    }
    Run<float> run;
#pragma unroll
    for (int i = 0; i < 8; ++i) run.value[i] = x.decode<float>(bits[i]);
    return run;
  }

  static INLINE u32 largest_of_team(u32 largest, const Arguments& arguments) {
    for (int lanes = 1; lanes < min(arguments.team, kWarpSize); lanes *= 2)
      largest = max(largest, __shfl_xor_sync(~0u, largest, lanes));
    if (arguments.team <= kWarpSize) return largest;
    __shared__ u32 of_warp[kThreads / kWarpSize], of_grid;
    if (lane_index() == 0) of_warp[threadIdx.x / kWarpSize] = largest;
    __syncthreads();
    for (const u32 other : of_warp) largest = max(largest, other);
    if (!arguments.meeting) return largest;
    if (threadIdx.x == 0) {  // the launch is cooperative, so all blocks are running
      atomicMax(arguments.meeting, largest);
      __threadfence();
      atomicAdd(arguments.meeting + 1, 1);
      for (u32 tries = 0; atomicAdd(arguments.meeting + 1, 0) < gridDim.x; ++tries) {
        if (tries == 1u << 26) __trap();
        __nanosleep(200);
      }
      __threadfence();
      of_grid = atomicMax(arguments.meeting, 0);
    }
    __syncthreads();
    return of_grid;
  }

  static INLINE void run(const Arguments& arguments) {
    if constexpr (kHasDependentLaunch) let_next_kernel_start();
    const u32 team = arguments.team, region_rows = arguments.region_rows, region_k = arguments.region_k;
    const u32 across = (arguments.k + region_k - 1) / region_k;
    const u32 down = (arguments.rows + region_rows - 1) / region_rows;
    const u64 thread = u64(blockIdx.x) * kThreads + threadIdx.x, region = thread / team;
    const u64 band = region / across, member = band / down;
    const int first_row = band % down * region_rows, first_k = region % across * region_k;
    const int end_row = region < arguments.regions ? min(first_row + region_rows, arguments.rows) : 0;
    const u32 length = min(region_k, arguments.k - first_k), runs = (length + 7) / 8, rank = thread % team;
    const u32 own_row = first_row + rank / runs, own_run = rank % runs;
    const u32 row_step = team / runs, run_step = team % runs;
    Matrix x = arguments.x;
    x.data += member * arguments.batch_stride;
    const auto for_each_run = [&](auto visit) {
      for (u32 row = own_row, at = own_run; row < end_row;) {
        const int k = first_k + 8 * at, count = length - 8 * at;
        visit(load(x, row, k, count), (member * arguments.rows + row) * arguments.k + k, count);
        row += row_step, at += run_step;
        if (at >= runs) ++row, at -= runs;
      }
    };

    if constexpr (kHasDependentLaunch) wait_for_previous_kernel();
    u32 largest = 0;  // as bits, among which NaN is the largest
    for_each_run([&](const Run<float>& run, i64, int) {
      for (const float value : run.value) largest = max(largest, __float_as_uint(value) & 0x7fffffff);
    });
    const Encoder encoder(largest_of_team(largest, arguments), x.format, arguments.to);
    if (rank == 0 && end_row) encoder.store_scale(arguments.to, region);
    for_each_run(
        [&](const Run<float>& run, i64 index, int count) { encoder.store(arguments.to, index, run, count); });
  }
};
