// How RDNA3's WMMA adds two 16-bit products to an fp32 accumulator. The rules are those that were measured on
// gfx1151 in issue 12056 of ROCm/rocm-systems, as AMD's rocjitsu has them:
//
// - bf16 operands and accumulators that are subnormal count as zero.
// - The three terms are cut off at one unit: 2^-24 of the larger product of the operands' exponent fields, or
//   2^-26 of the largest term's leading bit if that is more.
// - A term whose sign is not the accumulator's, be it zero, is taken one unit too large.
// - The sum is rounded to the nearest fp32, and flushed if that is subnormal.
//
// So -1 + 3 * 8 + 8 * 4 is 55.000004. Doubles hold every step exactly, and four elements go at a time.
#pragma once
#include "simulator/matrix.h"

namespace sim::rdna3 {

using Doubles = Vec<double, 4>;
using Bits = Vec<long, 4>;

constexpr long kExponentMask = 0x7ffl << 52;

inline Doubles magnitude(Doubles x) { return __builtin_elementwise_abs(x); }
inline Doubles larger(Doubles x, Doubles y) { return x > y ? x : y; }
inline Doubles leading_bit(Doubles x) { return Doubles(Bits(x) & kExponentMask); }
inline Doubles sign(Doubles x) { return __builtin_elementwise_copysign(Doubles{1, 1, 1, 1}, x); }

struct Factors {
  Doubles value, exponent;  // the power of two that the exponent field stands for, or 0 for a zero
};

template <class Format>
Factors factors(Doubles value) {
  const Doubles smallest = Doubles{} + Format::kSmallestNormal;
  if (__is_same(Format, Bf16)) value = magnitude(value) < smallest ? 0 * value : value;
  return {value, value == 0 ? Doubles{} : larger(leading_bit(value), smallest)};
}

inline Float4 add_two(Float4 accumulator, const Factors (&a)[2], const Factors (&b)[2]) {
  const Doubles given = __builtin_convertvector(accumulator, Doubles);
  const Doubles c = magnitude(given) < double(Fp32::kSmallestNormal) ? 0 * given : given;
  const Doubles terms[] = {c, a[0].value * b[0].value, a[1].value * b[1].value};
  const Doubles plain = terms[0] + terms[1] + terms[2];
  const Doubles largest = larger(magnitude(c), larger(magnitude(terms[1]), magnitude(terms[2])));
  const Doubles fields = larger(a[0].exponent * b[0].exponent, a[1].exponent * b[1].exponent);
  const Doubles unit = larger(fields * 0x1p-24, leading_bit(largest) * 0x1p-26), per_unit = 1 / unit;

  Doubles units = {};
  for (const Doubles term : terms)
    units += __builtin_elementwise_trunc(term * per_unit) + (sign(term) == sign(c) ? Doubles{} : sign(term));
  // The units are rounded on their own, so that a sum near the least normal number keeps 24 bits.
  Doubles sum = __builtin_convertvector(__builtin_convertvector(units, Float4), Doubles) * unit;
  sum = magnitude(sum) >= double(Fp32::kSmallestNormal) ? sum : Doubles{};
  return __builtin_convertvector(magnitude(plain) < __builtin_inf() ? sum : plain, Float4);
}

}  // namespace sim::rdna3
