// From a sum to an element of the result: add the bias, apply EpilogueFunction, round once, store.
#pragma once
#include "epilogue/matrix.cuh"

// Its two steps can be taken apart, for epilogue/gated.cuh: `biased` goes by the row n of b, and `finish` by
// the result's column.
struct BiasEpilogue : Tensors<EpilogueFunction::kTensors> {
  static constexpr int kTensors = EpilogueFunction::kTensors;
  static constexpr int kSums = 1, kSides = 1;  // see epilogue/gated.cuh

  Matrix out;
  Matrix bias;  // null for none

  // The bias and then the tensors, still in their stored formats, so that nothing waits for them until
  // `store`.
  struct Fetched {
    u32 bits[1 + kTensors];
  };

  INLINE int weight_row(int n) const { return n; }
  INLINE int side_rows() const { return 0; }

  INLINE Fetched fetch(int m, int n) const { return fetch(m, n, n); }
  INLINE Fetched fetch(int m, int n, int column) const {
    Fetched fetched = {bias.data ? bias.bits_at(m, n) : 0};
#pragma unroll
    for (int i = 0; i < kTensors; ++i) fetched.bits[1 + i] = tensor(i, {}).bits_at(m, column);
    return fetched;
  }

  template <class Sum>
  INLINE void store(int m, int n, Sum sum, Fetched fetched) const {
    const Sum sums[] = {biased(sum, fetched)};
    finish(m, n, sums, fetched);
  }

  // The first `count` of a run. A whole one takes 16-byte stores, if it is contiguous and aligned.
  template <class Sum>
  INLINE void store(int m, int n, const Run<Sum>& run, int count) const {
    const Run<Sum> runs[] = {biased(m, n, run, count)};
    finish(m, n, runs, count);
  }
  template <class Sum>
  INLINE void store(int m, int n, const Run<Sum> (&runs)[kSums], int count) const {
    store(m, n, runs[0], count);
  }

  template <class Sum>
  INLINE Sum biased(Sum sum, Fetched fetched) const {
    return sum + bias.decode<Sum>(fetched.bits[0]);
  }

  template <class Sum>
  INLINE Run<Sum> biased(int m, int n, Run<Sum> run, int count) const {
    if (!bias.data) return run;
    u32 bits[8];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      bits[i] =
          bias.is_wide() ? bias.at<u32>(m, n + min(i, count - 1)) : bias.at<u16>(m, n + min(i, count - 1));
#pragma unroll
    for (int i = 0; i < 8; ++i) run.value[i] += bias.decode<Sum>(bits[i]);
    return run;
  }

  template <class Sum, int kCount>
  INLINE void finish(int m, int n, const Sum (&sums)[kCount], Fetched fetched) const {
    Sum sum = sums[0];
    if constexpr (EpilogueFunction::kIsGiven) {
      float values[kCount + kTensors];
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = sums[i];
#pragma unroll
      for (int i = 0; i < kTensors; ++i)
        values[kCount + i] = tensor(i, {}).decode<float>(fetched.bits[1 + i]);
      sum = EpilogueFunction::of(values);
    }
    put(m, n, sum);
  }

  template <class Sum, int kCount>
  INLINE void finish(int m, int n, const Run<Sum> (&runs)[kCount], int count) const {
    Run<Sum> run = runs[0];
    if constexpr (EpilogueFunction::kIsGiven) {
      float values[8][kCount + kTensors];
#pragma unroll
      for (int i = 0; i < 8 * kCount; ++i) values[i % 8][i / 8] = runs[i / 8].value[i % 8];
#pragma unroll
      for (int i = 0; i < kTensors; ++i) {
        const Run<float> own = tensor(i, {}).load(m, n, count);
#pragma unroll
        for (int e = 0; e < 8; ++e) values[e][kCount + i] = own.value[e];
      }
#pragma unroll
      for (int e = 0; e < 8; ++e) run.value[e] = EpilogueFunction::of(values[e]);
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

  INLINE const BiasEpilogue& of_expert(int) const { return *this; }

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
  static constexpr int kSums = 1, kSides = 1;

  char* out;
  i64 slice_stride;  // bytes
  float scale;

  template <class Sum>
  INLINE void store(int m, int n, const Run<Sum> (&runs)[kSums], int /*count*/) const {
    u64 bytes = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) bytes |= u64(Int8::round(float(runs[0].value[i]) * scale)) << 8 * i;
    *reinterpret_cast<u64*>(out + n / 32 * slice_stride + i64(m) * 32 + n % 32) = bytes;
  }

  INLINE InterleavedInt8Epilogue shifted(i64 out_bytes, i64 /*bias_bytes*/, Member) const {
    return {out + out_bytes, slice_stride, scale};
  }
};
