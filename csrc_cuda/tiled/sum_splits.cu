// The second pass of split-K without a cluster: each thread adds one result's partial sums in order, and
// stores it.
#include "epilogue/scaled.cuh"
#include "ptx/sync.cuh"
#include "tiled/batch.cuh"

// Config has Sum, the type of a partial sum, and Epilogue.
template <class Config>
struct SumSplits {
  using Sum = typename Config::Sum;
  using Epilogue = typename Config::Epilogue;

  struct Arguments {
    const Sum* partials;  // [splits][batch][m][n]
    i64 results;
    Epilogue epilogue;
    Batch batch;
    int m, n, splits;
  };

  static INLINE void run(const Arguments& arguments) {
    if constexpr (kHasDependentLaunch) wait_for_previous_kernel();
    const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (index >= arguments.results) return;
    const i64 rows = index / arguments.n;
    const int column = index % arguments.n, row = rows % arguments.m, member = rows / arguments.m;
    const Batch& batch = arguments.batch;
    const Epilogue epilogue = arguments.epilogue.shifted(
        batch.offset(batch.out, member), batch.offset(batch.bias, member), batch.member(member));
    const auto fetched = epilogue.fetch(row, column);
    Sum sum = 0;
#pragma unroll 8
    for (int split = 0; split < arguments.splits; ++split)
      sum += arguments.partials[split * arguments.results + index];
    epilogue.store(row, column, sum, fetched);
  }
};
