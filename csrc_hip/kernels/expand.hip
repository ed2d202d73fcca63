// Decodes some rows of an operand to a type that the vendor's library multiplies. A thread takes 16 bytes of
// codes. Scales along K go into the values, which are rounded once; those for a row are left to the epilogue.
//
// Config: From, a Side; Operand; kHeadroom, a power of two to divide by; kThreads.
#include "formats/float16.h"
#include "operands/stored.h"

using From = Config::From;
using Format = From::Format;
using Operand = Config::Operand;
constexpr int kLaneK = 8 * sizeof(Vector) / Format::kBits, kVectors = Operand::kBits / Format::kBits;

struct Arguments {
  Stored from;
  Vector* to;  // contiguous
  int first_row, rows, k;
};

template <class To>
INLINE Vector scaled(Vector values, float scale) {
#pragma clang fp contract(off)
  Vec<u16, kPerVector> rounded;
#pragma unroll
  for (int i = 0; i < kPerVector; ++i) rounded[i] = To::round(element<To>(values, i) * scale);
  return Vector(rounded);
}

extern "C" __global__ __launch_bounds__(Config::kThreads) void expand(Arguments args) {
  const Stored& from = args.from;
  const u32 index = blockIdx.x * Config::kThreads + threadIdx.x, per_row = args.k / kLaneK;
  const u32 row = args.first_row + index / per_row, k = index % per_row * kLaneK;
  if (index / per_row >= args.rows) return;
  struct Pieces {
    Codes<Format, Operand> of[kVectors];
  };
  const u8* own = from.codes.data + From::row_offset(from, row) + From::k_offset(k);
  const auto codes = bit_cast<Pieces>(*reinterpret_cast<const Vector*>(own));
  Group group = {};
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (From::kSpan && v * kPerVector % max(From::kSpan, 1) == 0)
      group = Format::group(From::load_group(from, From::locate_group(from, 0, row, k + v * kPerVector)),
                            from.scale_type);
    const Vector values = Format::decode<Operand>(codes.of[v], group);
    constexpr bool kScales = From::kSpan && !Format::kDecodesScale;
    args.to[i64(index) * kVectors + v] =
        kScales ? scaled<Float16<Operand>>(values, group.scale / Config::kHeadroom) : values;
  }
}
