// Matrices with any strides, in a format that is known only at run time.
#pragma once
#include "ptx/memory.cuh"

template <class Sum>
constexpr bool kIsInteger = Sum(1) / 2 == 0;

struct Matrix {
  char* data;
  i64 row_stride, column_stride;  // in elements
  ElementFormat format;

  INLINE bool is_wide() const { return format >= ElementFormat::kFp32; }

  template <class Element>
  INLINE Element& at(int row, int column) const {
    return reinterpret_cast<Element*>(data)[row * row_stride + column * column_stride];
  }

  INLINE u32 bits_at(int row, int column) const {
    return is_wide() ? at<volatile u32>(row, column) : at<volatile u16>(row, column);
  }

  INLINE void clear(int row, int column) const {
    is_wide() ? void(at<u32>(row, column) = 0) : void(at<u16>(row, column) = 0);
  }

  // Integer sums go only with int32, and float sums only with the float formats.
  template <class Sum>
  INLINE Sum decode(u32 bits) const {
    if (kIsInteger<Sum> || is_wide()) return bit_cast<Sum>(bits);
    return format == ElementFormat::kFp16 ? Fp16::to_float(bits) : Bf16::to_float(bits);
  }

  // Zeros stand in for what lies past `count`.
  template <class Element>
  INLINE uint4 load_vector(int row, int column, int count) const {
    constexpr int kCount = kVectorBytes / sizeof(Element), kPerWord = kCount / 4;
    const Element* const from = &at<Element>(row, column);
    if (count >= kCount && column_stride == 1 && u64(from) % kVectorBytes == 0) return load_global(from);
    u32 words[4] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < count)
        words[i / kPerWord] |= load_element<sizeof(Element)>(from + i * column_stride) << i % kPerWord * 16;
    }
    return {words[0], words[1], words[2], words[3]};
  }

  INLINE Run<float> load(int row, int column, int count) const {
    if (is_wide()) {
      const uint4 both[] = {load_vector<u32>(row, column, count),
                            load_vector<u32>(row, column + 4, count - 4)};
      return bit_cast<Run<float>>(both);
    }
    const uint4 v = load_vector<u16>(row, column, count);
    return format == ElementFormat::kFp16 ? widened<Fp16>(v) : widened<Bf16>(v);
  }

  template <class Format>
  static INLINE Run<float> widened(uint4 v) {
    const u32 pairs[] = {v.x, v.y, v.z, v.w};
    Run<float> run;
#pragma unroll
    for (int i = 0; i < 8; ++i) run.value[i] = Format::to_float(pairs[i / 2] >> i % 2 * 16);
    return run;
  }

  template <class Format, class Sum>
  static INLINE uint4 rounded(const Run<Sum>& run) {
    const auto pair = [&](int i) { return Format::round(run.value[i], run.value[i + 1]); };
    return {pair(0), pair(2), pair(4), pair(6)};
  }
};

// Of a batch with two dimensions.
struct Member {
  u32 outer, inner;
};

// The tensors that an element-wise function is bound to. As a base class, none take no room.
template <int kCount>
struct Tensors {
  struct {
    Matrix matrix;
    i64 outer_stride, inner_stride;  // in bytes
  } all[kCount];

  INLINE Matrix tensor(int index, Member of) const {
    Matrix matrix = all[index].matrix;
    matrix.data += of.outer * all[index].outer_stride + of.inner * all[index].inner_stride;
    return matrix;
  }

  INLINE void move_to(Member member) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) all[i].matrix = tensor(i, member);
  }
};

template <>
struct Tensors<0> {
  INLINE Matrix tensor(int, Member) const { return {}; }
  INLINE void move_to(Member) {}
};
