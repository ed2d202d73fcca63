// An operand as it lies in memory: its codes, and the scales and zero points that vary along K.
#pragma once
#include "formats/format.h"

struct Strided {
  const u8* data;
  i64 member_stride, row_stride, k_stride;  // in bytes
};

struct Stored {
  Strided codes, scales, zeros;  // rows of codes are contiguous and aligned; zeros may be null
  FloatType scale_type;
  int row_shift, k_shift;  // a scale serves 2^row_shift rows and 2^k_shift values of k
};

struct GroupAddress {
  const u8 *scale, *zero;
};

// What a kernel is compiled for of one operand. At least kSpanK values share each scale; 0 where none varies
// along K. With kIsShuffled it is in AITER's layout (docs/formats.md).
//
// An address is the sum of a part for the row and parts for k, so that the lanes can share most of it.
template <class Policy, int kSpanK = 0, bool kIsShuffled = false>
struct Side {
  using Format = Policy;
  static constexpr int kSpan = kSpanK;
  static constexpr bool kShuffled = kIsShuffled;
  static constexpr int kRowMultiple = kShuffled ? 16 : 1;  // of the rows from which offsets can count

  static INLINE i64 row_offset(const Stored& from, u32 row) {
    return kShuffled ? row / 16 * from.codes.row_stride + row % 16 * sizeof(Vector)
                     : row * from.codes.row_stride;
  }

  static INLINE u32 k_offset(u32 k) {
    const u32 bytes = k / 2 * (Format::kBits / 4);
    return kShuffled ? bytes / sizeof(Vector) * 256 + bytes % sizeof(Vector) : bytes;
  }

  static INLINE i64 scale_row_offset(const Stored& from, u32 row) {
    if (kShuffled) return row / 32 * from.scales.row_stride + row % 16 * 4 + row % 32 / 16;
    return (row >> from.row_shift) * from.scales.row_stride;
  }

  static INLINE i64 scale_k_offset(const Stored& from, u32 k) {
    const u32 group = group_of(from, k);
    return kShuffled ? group / 8 * 256 + group % 4 * 64 + group % 8 / 4 * 2 : group * from.scales.k_stride;
  }

  static INLINE u32 group_of(const Stored& from, u32 k) {
    return Format::kBlock ? k / kSpan : k >> from.k_shift;
  }

  static INLINE GroupAddress locate_group(const Stored& from, int member, u32 row, u32 k) {
    const Strided &scales = from.scales, &zeros = from.zeros;
    return {
        scales.data + member * scales.member_stride + scale_row_offset(from, row) + scale_k_offset(from, k),
        zeros.data + member * zeros.member_stride + row * zeros.row_stride +
            group_of(from, k) * zeros.k_stride};
  }

  // The group that lies `further` along K, which is a multiple of a power of two above the address's own k.
  static INLINE GroupBits load_group(const Stored& from, GroupAddress at, u32 further = 0) {
    return Format::load_group(at.scale + scale_k_offset(from, further),
                              at.zero + group_of(from, further) * from.zeros.k_stride, from.zeros.data,
                              from.scale_type);
  }
};
