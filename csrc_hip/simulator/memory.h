// Every load and store of a kernel comes here first, and must fall in its lane's stack, in LDS, or on the
// elements of a tensor that the launch was given. Those on tensors are counted.
//
// The kernel is built with the address sanitizer's instrumentation, whose callbacks these are.
#pragma once
#include "simulator/banks.h"
#include "simulator/lds.h"

// The linker's names for the ends of the module's constants and code.
extern "C" char __ehdr_start[], _etext[];

namespace sim {

constexpr u64 kOutside = ~0ul;
constexpr u64 kMaxAccessesAlone = 1 << 26;

// Where the bytes lie among the tensor's own, were it packed.
inline u64 position_in(const Tensor& tensor, u64 address, u64 bytes) {
  u64 offset = address - tensor.start, run = 0;
  if (offset >= tensor.span) return kOutside;
  for (u64 d = 0; d < tensor.dims; ++d) {
    const u64 index = offset / tensor.dim[d].stride;
    if (index >= tensor.dim[d].size) return kOutside;
    offset -= index * tensor.dim[d].stride;
    run = run * tensor.dim[d].size + index;
  }
  return offset + bytes <= tensor.run ? run * tensor.run + offset : kOutside;
}

inline void count_read(Tensor& tensor, u64 position, u64 bytes) {
  tensor.read += bytes;
  for (const u64 end = position + bytes; position < end;) {
    const u64 shift = position % 8, count = end - position < 8 - shift ? end - position : 8 - shift;
    const u32 bits = ((1u << count) - 1) << shift;
    u8& seen = tensor.was_read[position / 8];
    tensor.read_again += __builtin_popcount(seen & bits);
    seen |= bits;
    position += count;
  }
}

[[noreturn]] inline void report_stray(u64 address, u64 bytes, bool writes) {
  const auto distance = [&](u64 start, u64 span) {
    return address < start ? start - address : address - start < span ? 0 : address - start - span;
  };
  u64 least = distance(u64(__start_lds), lds::size()), start = u64(__start_lds);
  const char* nearest = "LDS";
  for (u64 i = 0; i < launch->tensor_count; ++i) {
    const Tensor& tensor = launch->tensors[i];
    if (tensor.start && distance(tensor.start, tensor.span) < least) {
      least = distance(tensor.start, tensor.span), start = tensor.start;
      nearest = tensor.name;
    }
  }
  fault("out of bounds: it %s %lu bytes at offset %ld of %s", writes ? "writes" : "reads", bytes,
        address - start, nearest);
}

inline void access_global(u64 address, u64 bytes, bool writes) {
  for (Tensor* tensor = launch->tensors; tensor < launch->tensors + launch->tensor_count; ++tensor) {
    const u64 position = position_in(*tensor, address, bytes);
    if (position == kOutside) continue;
    if (!writes) return count_read(*tensor, position, bytes);
    tensor->written += bytes;
    return;
  }
  const bool constant = address >= u64(__ehdr_start) && address + bytes <= u64(_etext);
  if (writes || !constant) report_stray(address, bytes, writes);
}

__attribute__((always_inline)) inline void access(u64 address, u64 bytes, bool writes, u64 alignment = 1) {
  if (address - lane->stack < launch->stack_bytes || !bytes) return;
  if (++lane->accesses > kMaxAccessesAlone) fault("it seems to spin, but no other wave runs until it waits");
  if (lds::holds(address, bytes)) {
    lds::access(address, bytes, writes);
    if (launch->counts_banks) banks::note(CALL_SITE, address - u64(__start_lds), bytes, writes);
  } else {
    access_global(address, bytes, writes);
  }
  if (address % alignment)
    fault("misaligned: an access of %lu bytes is %lu past a multiple", bytes, address % bytes);
}

}  // namespace sim

#define DEFINE_CALLBACKS(bytes)                                                                      \
  void __asan_load##bytes##_noabort(sim::u64 address) { sim::access(address, bytes, false, bytes); } \
  void __asan_store##bytes##_noabort(sim::u64 address) { sim::access(address, bytes, true, bytes); }

extern "C" {
DEFINE_CALLBACKS(1)
DEFINE_CALLBACKS(2)
DEFINE_CALLBACKS(4)
DEFINE_CALLBACKS(8)
DEFINE_CALLBACKS(16)
void __asan_loadN_noabort(sim::u64 address, sim::u64 bytes) { sim::access(address, bytes, false); }
void __asan_storeN_noabort(sim::u64 address, sim::u64 bytes) { sim::access(address, bytes, true); }
void __asan_handle_no_return() {}

void* __asan_memset(void* to, int value, sim::u64 bytes) {
  __asan_storeN_noabort(sim::u64(to), bytes);
  return __builtin_memset(to, value, bytes);
}
void* __asan_memmove(void* to, const void* from, sim::u64 bytes) {
  __asan_loadN_noabort(sim::u64(from), bytes);
  __asan_storeN_noabort(sim::u64(to), bytes);
  return __builtin_memmove(to, from, bytes);
}
void* __asan_memcpy(void* to, const void* from, sim::u64 bytes) { return __asan_memmove(to, from, bytes); }

void __builtin_amdgcn_global_load_lds(const void* from, void* to, unsigned bytes, int offset, int) {
  const char* source = static_cast<const char*>(from) + offset;
  if (bytes != 4 && bytes != 16) sim::fault("a load to LDS of %u bytes is not modelled", bytes);
  sim::access_global(sim::u64(source), bytes, false);
  sim::lds::queues[sim::lane->thread].issue(source, static_cast<char*>(to) + offset, bytes);
}

// Only vmcnt matters, in bits 15:14 and 3:0. Loads to registers count for nothing, so as little lands as can.
void __builtin_amdgcn_s_waitcnt(int counters) {
  sim::meet(CALL_SITE, sim::u32((counters >> 14 & 3) << 4 | (counters & 15)), sim::lds::wait_for_loads);
}
}
