// LDS: poisoned for each workgroup, with every race between waves found, whatever order they happened to run
// in.
//
// An epoch is the time between two barriers. Two waves race if they touch one byte in one epoch, and one
// writes. A load to LDS keeps its bytes out of reach from its issue until the wait that lands it.
#pragma once
#include "simulator/machine.h"

// The linker gathers the kernel's __shared__ variables between these.
extern "C" __attribute__((weak)) char __start_lds[], __stop_lds[];

namespace sim::lds {

constexpr u64 kMaxBytes = 256 * 1024;  // more than any GPU has, as the host pads variables differently

// A mark is an epoch plus a wave.
constexpr u32 kSeveralWaves = kMaxWaves, kEpochStep = 2 * kMaxWaves, kInFlight = ~0u;
inline u32 epoch, written[kMaxBytes], read[kMaxBytes];

inline u64 size() { return __stop_lds - __start_lds; }
inline bool holds(u64 address, u64 bytes) {
  return address - u64(__start_lds) < size() && address + bytes <= u64(__stop_lds);
}

inline void next_epoch() { epoch += kEpochStep; }

inline void start_launch() {
  if (size() > kMaxBytes) fault("the module declares %lu bytes of LDS", size());
  epoch = 0;
  __builtin_memset(written, 0, size() * sizeof(u32));
  __builtin_memset(read, 0, size() * sizeof(u32));
}

inline void start_workgroup() {
  next_epoch();
  __builtin_memset(__start_lds, 0xff, size());  // NaN in every float format
}

[[noreturn]] inline void report(u64 offset, u64 bytes, bool writes) {
  const char* verb = writes ? "writes" : "reads";
  for (u64 i = offset; i < offset + bytes; ++i) {
    if (written[i] == kInFlight) fault("%s LDS byte %lu before the wait for the load that fills it", verb, i);
  }
  fault("race: it %s LDS byte %lu, which another wave has %s with no barrier between", verb, offset,
        writes ? "used" : "written");
}

__attribute__((always_inline)) inline void access(u64 address, u64 bytes, bool writes) {
  const u64 offset = address - u64(__start_lds);
  const u32 now = epoch, own = now + wave_index();
  u32 clash = 0;
  for (u64 i = offset; i < offset + bytes; ++i) {
    clash |= (written[i] >= now) & (written[i] != own);
    if (writes) clash |= (read[i] >= now) & (read[i] != own);
  }
  if (clash) report(offset, bytes, writes);
  for (u64 i = offset; i < offset + bytes; ++i) {
    if (writes) {
      written[i] = own;
    } else {
      read[i] = read[i] < now || read[i] == own ? own : now + kSeveralWaves;
    }
  }
}

// A lane's loads that have not landed, oldest first. As in the hardware's counter, there is room for 63.
struct Queue {
  struct Load {
    char *base, *to;
    u64 bytes;
    char data[16];
  };
  static constexpr u32 kCapacity = 63;

  u32 first, count;
  Load loads[kCapacity + 1];

  Load& operator[](u32 i) { return loads[(first + i) % (kCapacity + 1)]; }

  void issue(const char* from, char* base, u64 bytes) {
    char* const to = base + lane_index() * bytes;
    if (!holds(u64(to), bytes)) fault("out of bounds: a load to LDS lands outside every __shared__ variable");
    access(u64(to), bytes, true);
    land_all_but(kCapacity - 1);
    Load& load = (*this)[count++];
    load = {base, to, bytes, {}};
    __builtin_memcpy(load.data, from, bytes);
    mark(load, kInFlight);
  }

  void land_all_but(u32 left) {
    for (; count > left; --count, ++first) {
      const Load& load = (*this)[0];
      __builtin_memcpy(load.to, load.data, load.bytes);
      mark(load, epoch + wave_index());
    }
  }

  static void mark(const Load& load, u32 value) {
    for (u64 i = 0; i < load.bytes; ++i) written[load.to - __start_lds + i] = value;
  }
};

inline Queue queues[kMaxWaves * kWaveSize];

// The hardware takes the base from one lane. Lanes with equally many loads in flight have issued the same
// ones.
inline void wait_for_loads() {
  Queue* const wave = queues + wave_index() * kWaveSize;
  for (int l = 1; l < kWaveSize; ++l) {
    for (u32 i = 0; wave[l].count == wave[0].count && i < wave[0].count; ++i) {
      if (wave[l][i].base != wave[0][i].base) fault("lanes 0 and %d give one load to LDS different bases", l);
    }
  }
  for (int l = 0; l < kWaveSize; ++l) wave[l].land_all_but(slot<u32>(l));
}

}  // namespace sim::lds
