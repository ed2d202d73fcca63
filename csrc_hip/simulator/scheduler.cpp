// Runs a kernel that was compiled for the host, with one fibre for each lane.
//
// Workgroups run one at a time, in the order that the launch gives. Between two barriers its waves run one at
// a time, in an order shuffled by the seed. Within a wave each lane runs until it reaches an instruction that
// needs them all; when all wait at the same one, it is executed, and they go on. If they wait at different
// ones, or some have ended, that is a fault.
//
// This file is linked into each kernel's module, and is not instrumented itself. It is not safe for threads.
#include "simulator/cross_lane.h"
#include "simulator/fp4.h"
#include "simulator/memory.h"
#include "simulator/wmma.h"

extern "C" {
void sim_kernel(const char* arguments);
int clock_gettime(int clock, long (*seconds_and_nanoseconds)[2]), usleep(unsigned microseconds);
}

namespace sim {

constexpr u64 kMaxStepsAlone = 1 << 22;

void at_barrier() {}

void run_lane() {
  sim_kernel(launch->arguments);
  lds::queues[lane->thread].land_all_but(0);
  wait_at(nullptr);
}

// Runs until the wave reaches a barrier (true), or ends (false).
bool run_wave(Lane* wave) {
  for (u64 steps = 0; steps < kMaxStepsAlone; ++steps) {
    const auto first_alive = [&] {
      for (lane = wave; lane < wave + kWaveSize - 1 && !lane->site;) ++lane;
      return lane->site;
    };
    if (!first_alive()) return false;
    switch_fibre(scheduler, lane->fibre);
    banks::settle();
    const void* site = first_alive();
    if (!site) return false;
    for (int l = 0; l < kWaveSize; ++l) {
      if (wave[l].site == site || (!wave[l].site && step == at_barrier)) continue;
      fault("divergence: it is at a barrier or cross-lane instruction, but lane %d %s", l,
            wave[l].site ? "is at another" : "has ended");
    }
    if (step == at_barrier) return true;
    step();
  }
  fault("it seems to spin, but no other wave runs until it reaches a barrier");
}

u32 random_below(u32 limit) {
  launch->seed = launch->seed * 6364136223846793005ul + 1442695040888963407ul;  // Knuth's generator for MMIX
  return (launch->seed >> 33) % limit;
}

void run_workgroup() {
  lds::start_workgroup();
  for (u32 thread = 0; thread < launch->threads; ++thread) {
    char* const stack = launch->stacks + thread * launch->stack_bytes;
    lanes[thread] = {Fibre::starting(run_lane, stack + launch->stack_bytes), lanes, u64(stack), 0, thread};
    lds::queues[thread].count = 0;
  }
  const int waves = launch->threads / kWaveSize;
  for (bool waiting = true; waiting; lds::next_epoch()) {
    int order[kMaxWaves] = {};
    for (int i = 0; i < waves; ++i) {
      const int other = random_below(i + 1);
      order[i] = order[other], order[other] = i;
    }
    waiting = false;
    for (int i = 0; i < waves; ++i) waiting |= run_wave(lanes + order[i] * kWaveSize);
  }
}

// A fibre too, so that a fault anywhere can leave for the caller.
void run_grid() {
  lds::start_launch();
  banks::count = 0;
  const u64 x = launch->grid[0], y = launch->grid[1];
  for (u64 i = 0; i < x * y * launch->grid[2]; ++i) {
    const u64 index = launch->order[i];
    workgroup[0] = index % x, workgroup[1] = index / x % y, workgroup[2] = index / x / y;
    run_workgroup();
  }
  switch_fibre(scheduler, caller);
}

}  // namespace sim

using namespace sim;

extern "C" {
unsigned __builtin_amdgcn_workitem_id_x() { return lane->thread; }
unsigned short __builtin_amdgcn_workgroup_size_x() { return launch->threads; }
unsigned sim_workgroup_id(int axis) { return workgroup[axis]; }
unsigned sim_grid_size(int axis) { return launch->grid[axis] * (axis ? 1 : launch->threads); }

void __builtin_amdgcn_s_barrier() { meet(CALL_SITE, 0, at_barrier); }
void __builtin_amdgcn_s_sleep(int) { usleep(50); }  // the host may set a flag meanwhile

unsigned long sim_steady_counter() {
  constexpr int kMonotonic = 1;
  long now[2];
  clock_gettime(kMonotonic, &now);
  return now[0] * arch::kCounterHz + now[1] / (1'000'000'000 / arch::kCounterHz);
}

void sim_trap() { fault("it trapped"); }
void __ubsan_handle_divrem_overflow_abort(void*, void*, void*) { fault("integer division by zero"); }

// Leaves a message in `fault` if the kernel misbehaves.
__attribute__((visibility("default"))) void sim_launch(Launch* described) {
  launch = described, lane = lanes;
  switch_fibre(caller,
               Fibre::starting(run_grid, launch->stacks + (launch->threads + 1) * launch->stack_bytes));
}
}
