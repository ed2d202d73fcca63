// From a sum to an element of the result: add the bias, apply EpilogueFunction, round once, store.
#pragma once
#include "epilogue/matrix.cuh"

struct BiasEpilogue : Tensors<EpilogueFunction::kTensors> {
  static constexpr bool kScales = false;
  static constexpr int kTensors = EpilogueFunction::kTensors;

  Matrix out;
  Matrix bias;  // null for none

  // The bias and then the tensors, still in their stored formats, so that nothing waits for them until
  // `store`.
  struct Fetched {
    u32 bits[1 + kTensors];
  };

  INLINE Fetched fetch(int m, int n) const {
    Fetched fetched = {bias.data ? bias.bits_at(m, n) : 0};
#pragma unroll
    for (int i = 0; i < kTensors; ++i) fetched.bits[1 + i] = tensor(i, {}).bits_at(m, n);
    return fetched;
  }

  template <class Sum>
  INLINE void store(int m, int n, Sum sum, Fetched fetched) const {
    sum += bias.decode<Sum>(fetched.bits[0]);
    if constexpr (EpilogueFunction::kIsGiven) {
      float values[1 + kTensors] = {float(sum)};
#pragma unroll
      for (int i = 0; i < kTensors; ++i) values[1 + i] = tensor(i, {}).decode<float>(fetched.bits[1 + i]);
      sum = EpilogueFunction::of(values);
    }
    put(m, n, sum);
  }

  // The first `count` of a run. A whole one takes 16-byte stores, if it is contiguous and aligned.
  template <class Sum>
  INLINE void store(int m, int n, Run<Sum> run, int count) const {
    if (bias.data) {
      u32 bits[8];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        bits[i] =
            bias.is_wide() ? bias.at<u32>(m, n + min(i, count - 1)) : bias.at<u16>(m, n + min(i, count - 1));
#pragma unroll
      for (int i = 0; i < 8; ++i) run.value[i] += bias.decode<Sum>(bits[i]);
    }
    if constexpr (EpilogueFunction::kIsGiven) {
      float values[8][1 + kTensors];
#pragma unroll
      for (int i = 0; i < kTensors; ++i) {
        const Run<float> own = tensor(i, {}).load(m, n, count);
#pragma unroll
        for (int e = 0; e < 8; ++e) values[e][1 + i] = own.value[e];
      }
#pragma unroll
      for (int e = 0; e < 8; ++e) values[e][0] = run.value[e], run.value[e] = EpilogueFunction::of(values[e]);
    }
    char* const to = out.data + (m * out.row_stride + n) * (out.is_wide() ? 4 : 2);
    if (count < 8 || out.column_stride != 1 || u64(to) % kVectorBytes) {
#pragma unroll 1
      for (int i = 0; i < min(count, 8); ++i) {
        put(m, n + i, run.value[0]);
#pragma unroll
        for (int j = 0; j < 7; ++j) run.value[j] = run.value[j + 1];  // registers cannot be indexed
      }
    } else if (kIsInteger<Sum> || out.is_wide()) {
      *reinterpret_cast<Run<Sum>*>(to) = run;
    } else {
      *reinterpret_cast<uint4*>(to) =
          out.format == ElementFormat::kFp16 ? Matrix::rounded<Fp16>(run) : Matrix::rounded<Bf16>(run);
    }
  }

  INLINE const BiasEpilogue& unscaled() const { return *this; }

  // The same for another member of a batch.
  INLINE BiasEpilogue shifted(i64 out_bytes, i64 bias_bytes, Member member) const {
    BiasEpilogue other = *this;
    other.move_to(member);
    other.out.data += out_bytes, other.bias.data += bias_bytes;
    return other;
  }

 private:
  INLINE void put(int m, int n, int sum) const { out.at<int>(m, n) = sum; }
  INLINE void put(int m, int n, float sum) const {
    if (out.is_wide()) {
      out.at<float>(m, n) = sum;
    } else {
      out.at<u16>(m, n) = out.format == ElementFormat::kFp16 ? Fp16::round(sum) : Bf16::round(sum);
    }
  }
};

// int8 results in slices 32 columns wide, as [N / 32][M][32]: scaled, rounded to even, and saturated. N must
// be a multiple of 8.
struct InterleavedInt8Epilogue {
  char* out;
  i64 slice_stride;  // bytes
  float scale;

  template <class Sum>
  INLINE void store(int m, int n, const Run<Sum>& run, int /*count*/) const {
    u64 bytes = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) bytes |= u64(Int8::round(float(run.value[i]) * scale)) << 8 * i;
    *reinterpret_cast<u64*>(out + n / 32 * slice_stride + i64(m) * 32 + n % 32) = bytes;
  }

  INLINE InterleavedInt8Epilogue shifted(i64 out_bytes, i64 /*bias_bytes*/, Member) const {
    return {out + out_bytes, slice_stride, scale};
  }
};
