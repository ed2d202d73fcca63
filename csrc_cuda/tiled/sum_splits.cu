// The second pass of split-K without a cluster: each thread adds one sum's parts in order, and stores it.
// With one split, it applies an epilogue that the kernel before it could not.
#include "epilogue/gated.cuh"
#include "schedule/grouped.cuh"
#include "tiled/batch.cuh"

// Config has Sum, the type of a partial sum; Epilogue; and kGrouped, whether the members are groups of rows.
template <class Config>
struct SumSplits {
  using Sum = typename Config::Sum;
  using Epilogue = typename Config::Epilogue;

  struct Arguments {
    const Sum* partials;  // [splits][batch][m][n]
    i64 results;
    Epilogue epilogue;
    Batch batch;
    Groups groups;
    int m, n, splits;
  };

  static INLINE void run(const Arguments& arguments) {
    if constexpr (kHasDependentLaunch) wait_for_previous_kernel();
    __shared__ Either<Config::kGrouped, GroupTable, char> table;
    if constexpr (Config::kGrouped) table.fill(arguments.groups, 1);
    const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (index >= arguments.results) return;
    const i64 rows = index / arguments.n;
    const int column = index % arguments.n, row = rows % arguments.m;
    int member = rows / arguments.m, expert = 0;
    if constexpr (Config::kGrouped) {
      if (row >= table.begins[arguments.groups.count])
        return arguments.epilogue.unscaled().out.clear(row, column / Epilogue::kSums);
      member = expert = GroupTable::find(table.begins, arguments.groups.count, row);
    }
    const Batch& batch = arguments.batch;
    const Epilogue epilogue = arguments.epilogue.of_expert(expert).shifted(
        batch.offset(batch.out, member), batch.offset(batch.bias, member), batch.member(member));
    const auto fetched = epilogue.fetch(row, column);
    const Sum* const parts = arguments.partials + rows * arguments.n + epilogue.weight_row(column);
    Sum sum = 0;
#pragma unroll 8
    for (int split = 0; split < arguments.splits; ++split) sum += parts[split * arguments.results];
    epilogue.store(row, column, sum, fetched);
  }
};
