// The state of a launch, and how a fault ends it.
#pragma once
#include "isa/arch.h"
#include "simulator/builtins.h"
#include "simulator/fibre.h"

extern "C" int snprintf(char*, unsigned long, const char*, ...);

namespace sim {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long;

constexpr int kWaveSize = arch::kWaveSize;
constexpr int kMaxWaves = 1024 / kWaveSize;

// Tensor and Launch are filled in by simulator.py.
struct Tensor {
  u64 start, span;
  u64 run;  // contiguous bytes
  u64 dims;
  struct {
    u64 stride, size;
  } dim[8];      // of runs, longest stride first
  u8* was_read;  // a bit for each byte of the elements
  u64 read, read_again, written;
  const char* name;  // of its argument, for a fault's message
};

struct Launch {
  const char* arguments;
  Tensor* tensors;
  u64 tensor_count;
  u64 grid[3], threads;
  u64* order;  // of the workgroups
  u64 seed;
  char* stacks;  // one for each lane, and one for the scheduler
  u64 stack_bytes;
  u64 counts_banks, bank_conflicts;
  char fault[400];
};

// Runs once every lane has arrived at an instruction, on the operands in their slots.
using WaveStep = void (*)();

struct Lane {
  Fibre fibre;
  const void* site;  // where it waits; null once it has ended
  u64 stack;
  u64 accesses;  // since it last waited
  u32 thread;
};

struct Slot {
  alignas(64) char bytes[128];
};

inline Launch* launch;
inline u32 workgroup[3];
inline Lane lanes[kMaxWaves * kWaveSize];
inline Lane* lane;  // the one that is running
inline Slot slots[kWaveSize];
inline WaveStep step;
inline Fibre scheduler, caller;

inline int wave_index() { return lane->thread / kWaveSize; }
inline int lane_index() { return lane->thread % kWaveSize; }

// Abandons the launch.
template <class... Values>
[[noreturn]] void fault(const char* format, Values... values) {
  const int used = snprintf(launch->fault, sizeof launch->fault,
                            "in workgroup (%u, %u, %u), wave %d, lane %d: ", workgroup[0], workgroup[1],
                            workgroup[2], wave_index(), lane_index());
  snprintf(launch->fault + used, sizeof launch->fault - used, format, values..., 0);
  switch_fibre(lane->fibre, caller);
  __builtin_unreachable();
}

// Lets the next lane of the wave run, or after the last, the scheduler.
__attribute__((always_inline)) inline void wait_at(const void* site) {
  Lane* const self = lane;
  self->site = site, self->accesses = 0;
  Lane* next = self + 1;
  Lane* const end = self - self->thread % kWaveSize + kWaveSize;
  while (next < end && !next->site) ++next;
  if (next < end) lane = next;
  switch_fibre(self->fibre, next < end ? next->fibre : scheduler);
}

template <class Operands>
Operands& slot(int lane) {
  static_assert(sizeof(Operands) <= sizeof(Slot));
  return *reinterpret_cast<Operands*>(slots + lane);
}

// One instruction of the whole wave. Returns this lane's slot, as `whole_wave` has left it.
template <class Operands>
__attribute__((always_inline)) Operands meet(const void* site, Operands operands, WaveStep whole_wave) {
  slot<Operands>(lane_index()) = operands;
  step = whole_wave;
  wait_at(site);
  return slot<Operands>(lane_index());
}

#define CALL_SITE __builtin_return_address(0)

}  // namespace sim
