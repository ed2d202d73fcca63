// Which experts each token goes to, and with what weights. A pair is a token and one of its top-k slots.
#pragma once
#include "ptx/memory.cuh"

struct Routing {
  const char *ids, *weights;  // contiguous, with one for each pair
  int id_bytes;
  ElementFormat weight_format;
  int experts;

  // `experts` stands for any id that names none. It has no branch, so that several loads can be in flight.
  INLINE u32 expert(u32 pair) const {
    const char* const id = ids + i64(pair) * id_bytes;
    const u32 low = load_element<4>(id), high = load_element<4>(id + id_bytes - 4);
    return min(low | (id_bytes == 8 && high ? ~0u : 0), u32(experts));
  }

  INLINE float weight(i64 pair) const {
    if (weight_format == ElementFormat::kFp32) return __uint_as_float(load_element<4>(weights + 4 * pair));
    const u16 bits = load_element<2>(weights + 2 * pair);
    return weight_format == ElementFormat::kFp16 ? Fp16::to_float(bits) : Bf16::to_float(bits);
  }
};
