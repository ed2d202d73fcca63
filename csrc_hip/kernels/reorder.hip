// For weights in GPTQ's act-order: copies the activations with their columns in the order of the weights'. A
// workgroup takes a token, and a thread eight values at a time.
//
// Config: Tokens, a policy of schedule/tokens.h with a slot for each row; kThreads.
#include "isa/types.h"
#include "schedule/tokens.h"

struct Arguments {
  const u16* a;
  i64 a_stride;
  Vector* out;  // contiguous
  const int* order;
  i64 order_member_stride, order_stride;
  Config::Tokens tokens;
  int k;
};

extern "C" __global__ __launch_bounds__(Config::kThreads) void reorder(Arguments args) {
  const i64 token = blockIdx.x;
  const int member = args.tokens.at<1>(token).member;
  if (member == TokenRange::kNoWeights) return;
  const int* order = args.order + member * args.order_member_stride;
  for (int at = threadIdx.x * kPerVector; at < args.k; at += Config::kThreads * kPerVector) {
    Vec<u16, kPerVector> values;
#pragma unroll
    for (int i = 0; i < kPerVector; ++i)
      values[i] =
          args.a[token * args.a_stride + min(max(order[(at + i) * args.order_stride], 0), args.k - 1)];
    args.out[(token * args.k + at) / kPerVector] = Vector(values);
  }
}
