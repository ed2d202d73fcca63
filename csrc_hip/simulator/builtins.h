// What a kernel sees on the host in place of the GPU compiler's attributes and builtins. Its source, wrappers
// included, is not changed. A builtin that is missing here is a compile error.
#pragma once

#define __global__
#define __device__
#define __shared__ static __attribute__((used, section("lds")))
#define __launch_bounds__(threads)
#define address_space(number)
#define amdgpu_waves_per_eu(...)

namespace sim {
template <class Element, int kCount>
using Vec = Element __attribute__((ext_vector_type(kCount)));
using Float4 = Vec<float, 4>;
using Float8 = Vec<float, 8>;
using Int8Sums = Vec<int, 8>;
}  // namespace sim

struct __amdgpu_buffer_rsrc_t {
  const char* base;
  unsigned long bytes;
};

// Each call must stay one call, as its address tells whether the lanes of a wave are together.
#define SIM_WHOLE_WAVE __attribute__((convergent, nomerge, not_tail_called))
#define SIM_PER_LANE_CONSTANT __attribute__((const))

// name, rows and columns, the type of a lane's operand, how to decode its elements
#define SIM_FOR_EACH_MFMA(X)                      \
  X(4x4x1f32, 4, float, Fp32)                     \
  X(4x4x4f16, 4, SIM_VEC(_Float16, 4), Fp16)      \
  X(4x4x4bf16_1k, 4, SIM_VEC(short, 4), Bf16)     \
  X(16x16x4f32, 16, float, Fp32)                  \
  X(16x16x16f16, 16, SIM_VEC(_Float16, 4), Fp16)  \
  X(16x16x16bf16_1k, 16, SIM_VEC(short, 4), Bf16) \
  X(16x16x32_f16, 16, SIM_VEC(_Float16, 8), Fp16) \
  X(16x16x32_bf16, 16, SIM_VEC(__bf16, 8), Bf16)  \
  X(16x16x32_fp8_fp8, 16, long, Fp8)              \
  X(32x32x8bf16_1k, 32, SIM_VEC(short, 4), Bf16)
#define SIM_FOR_EACH_INTEGER_MFMA(X) X(16x16x16i8, int) X(16x16x32_i8, long) X(16x16x64_i8, SIM_VEC(int, 4))
// name, the type of a lane's operand, how to decode its elements
#define SIM_FOR_EACH_WMMA(X)                   \
  X(f16_w32, SIM_VEC(_Float16, 16), Fp16)      \
  X(bf16_w32, SIM_VEC(short, 16), Bf16)        \
  X(f16_w32_gfx12, SIM_VEC(_Float16, 8), Fp16) \
  X(bf16_w32_gfx12, SIM_VEC(short, 8), Bf16)   \
  X(fp8_fp8_w32_gfx12, SIM_VEC(int, 2), Fp8)
#define SIM_FOR_EACH_INTEGER_WMMA(X) X(iu8_w32, SIM_VEC(int, 4)) X(iu8_w32_gfx12, SIM_VEC(int, 2))
#define SIM_VEC(Element, count) sim::Vec<Element, count>
#define SIM_SUMS(size) sim::Vec<float, size == 32 ? 16 : 4>
#define SIM_DECLARE_MFMA(name, size, Operand, Format) \
  SIM_WHOLE_WAVE SIM_SUMS(size)                       \
      __builtin_amdgcn_mfma_f32_##name(Operand, Operand, SIM_SUMS(size), int, int, int);
#define SIM_DECLARE_INTEGER_MFMA(name, Operand)                                                             \
  SIM_WHOLE_WAVE sim::Vec<int, 4> __builtin_amdgcn_mfma_i32_##name(Operand, Operand, sim::Vec<int, 4>, int, \
                                                                   int, int);
#define SIM_DECLARE_WMMA(name, Operand, Format) \
  SIM_WHOLE_WAVE sim::Float8 __builtin_amdgcn_wmma_f32_16x16x16_##name(Operand, Operand, sim::Float8);
#define SIM_DECLARE_INTEGER_WMMA(name, Operand)                                                        \
  SIM_WHOLE_WAVE sim::Int8Sums __builtin_amdgcn_wmma_i32_16x16x16_##name(bool, Operand, bool, Operand, \
                                                                         sim::Int8Sums, bool);

extern "C" {
SIM_PER_LANE_CONSTANT unsigned __builtin_amdgcn_workitem_id_x();
SIM_PER_LANE_CONSTANT unsigned short __builtin_amdgcn_workgroup_size_x();
SIM_PER_LANE_CONSTANT unsigned sim_workgroup_id(int axis);
SIM_PER_LANE_CONSTANT unsigned sim_grid_size(int axis);

SIM_WHOLE_WAVE void __builtin_amdgcn_s_barrier();
SIM_WHOLE_WAVE void __builtin_amdgcn_wave_barrier();
SIM_WHOLE_WAVE void __builtin_amdgcn_s_waitcnt(int counters);
void __builtin_amdgcn_global_load_lds(const void* from, void* to, unsigned bytes, int offset, int policy);

SIM_WHOLE_WAVE int __builtin_amdgcn_readfirstlane(int value);
SIM_WHOLE_WAVE int __builtin_amdgcn_readlane(int value, int lane);
SIM_WHOLE_WAVE int __builtin_amdgcn_ds_bpermute(int address, int value);
SIM_WHOLE_WAVE unsigned long __builtin_amdgcn_ballot_w64(bool value);
SIM_WHOLE_WAVE unsigned __builtin_amdgcn_ballot_w32(bool value);
SIM_WHOLE_WAVE unsigned __builtin_amdgcn_permlanex16(unsigned old, unsigned value, unsigned low,
                                                     unsigned high, bool, bool);
SIM_WHOLE_WAVE int sim_update_dpp(int old, int value, int pattern, int rows, int banks, bool zero);

SIM_FOR_EACH_MFMA(SIM_DECLARE_MFMA)
SIM_FOR_EACH_INTEGER_MFMA(SIM_DECLARE_INTEGER_MFMA)
SIM_FOR_EACH_WMMA(SIM_DECLARE_WMMA)
SIM_FOR_EACH_INTEGER_WMMA(SIM_DECLARE_INTEGER_WMMA)
SIM_WHOLE_WAVE sim::Float4 __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(sim::Vec<int, 8> a,
                                                                            sim::Vec<int, 8> b, sim::Float4 c,
                                                                            int a_format, int b_format,
                                                                            int a_byte, int a_scales,
                                                                            int b_byte, int b_scales);
SIM_PER_LANE_CONSTANT unsigned __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16(unsigned old,
                                                                         sim::Vec<__bf16, 2> pair,
                                                                         float scale, int byte);
SIM_PER_LANE_CONSTANT sim::Vec<__bf16, 2> __builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(unsigned codes,
                                                                                    float scale, int byte);
SIM_PER_LANE_CONSTANT sim::Vec<float, 2> __builtin_amdgcn_cvt_scalef32_pk_f32_fp4(unsigned codes, float scale,
                                                                                  int byte);
SIM_PER_LANE_CONSTANT sim::Vec<float, 2> __builtin_amdgcn_cvt_pk_f32_fp8(int codes, bool upper);
SIM_PER_LANE_CONSTANT sim::Vec<_Float16, 2> __builtin_amdgcn_cvt_pkrtz(float first, float second);
SIM_PER_LANE_CONSTANT float __builtin_amdgcn_exp2f(float);
SIM_PER_LANE_CONSTANT float __builtin_amdgcn_rcpf(float);
float __builtin_amdgcn_fdot2(sim::Vec<_Float16, 2> a, sim::Vec<_Float16, 2> b, float sum, bool clamp);

[[noreturn]] void sim_trap();
unsigned long sim_steady_counter();
void __builtin_amdgcn_s_sleep(int time);
}

template <class Value>
__attribute__((always_inline)) Value __builtin_amdgcn_update_dpp(decltype(Value()) old, Value value,
                                                                 int pattern, int rows, int banks,
                                                                 bool zero) {
  const int old_bits = __builtin_bit_cast(int, old), bits = __builtin_bit_cast(int, value);
  return __builtin_bit_cast(Value, sim_update_dpp(old_bits, bits, pattern, rows, banks, zero));
}

// A selector of 8 to 11 repeats the sign of an odd byte, 12 gives zeros, and more gives ones.
inline unsigned __builtin_amdgcn_perm(unsigned high, unsigned low, unsigned selector) {
  const unsigned long bytes = static_cast<unsigned long>(high) << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 32; i += 8) {
    const unsigned at = selector >> i & 0xff;
    const unsigned byte = at < 8    ? bytes >> 8 * at
                          : at < 12 ? -(bytes >> (16 * (at - 8) + 15) & 1)
                                    : -(at > 12);
    result |= (byte & 0xff) << i;
  }
  return result;
}

inline __amdgpu_buffer_rsrc_t __builtin_amdgcn_make_buffer_rsrc(void* base, short stride, long bytes, int) {
  if (stride || bytes >> 32) sim_trap();  // only raw buffers are modelled, and their size has 32 bits
  return {static_cast<const char*>(base), static_cast<unsigned long>(bytes)};
}

namespace sim {
// What lies past the end reads as zeros. The scalar offset takes no part in that check.
template <class Words>
Words buffer_load(__amdgpu_buffer_rsrc_t buffer, unsigned offset, unsigned scalar_offset, int /*policy*/) {
  if (offset >= buffer.bytes) return {};
  if (offset + sizeof(Words) > buffer.bytes) sim_trap();  // a load across the end is not modelled
  return *reinterpret_cast<const Words*>(buffer.base + offset + scalar_offset);
}
}  // namespace sim
#define __builtin_amdgcn_raw_buffer_load_b32 sim::buffer_load<unsigned>
#define __builtin_amdgcn_raw_buffer_load_b64 sim::buffer_load<sim::Vec<unsigned, 2>>
#define __builtin_amdgcn_raw_buffer_load_b128 sim::buffer_load<sim::Vec<unsigned, 4>>

#define __builtin_amdgcn_mov_dpp(value, ...) __builtin_amdgcn_update_dpp(-1, value, __VA_ARGS__)
#define __builtin_amdgcn_workgroup_id_x() sim_workgroup_id(0)
#define __builtin_amdgcn_workgroup_id_y() sim_workgroup_id(1)
#define __builtin_amdgcn_workgroup_id_z() sim_workgroup_id(2)
#define __builtin_amdgcn_grid_size_x() sim_grid_size(0)
#define __builtin_amdgcn_grid_size_y() sim_grid_size(1)
#define __builtin_amdgcn_grid_size_z() sim_grid_size(2)
#define __builtin_readsteadycounter() sim_steady_counter()
#define __builtin_trap() sim_trap()

// Caches and timing are not modelled.
#define __builtin_amdgcn_fence(...) asm volatile("" ::: "memory")
#define __builtin_amdgcn_sched_barrier(mask) (void)0
#define __builtin_amdgcn_s_setprio(priority) (void)0

namespace sim {
// Calls a kernel with its arguments as they lie in the launch's buffer: in order, each at its own alignment.
template <class... Parameters>
__attribute__((no_sanitize("kernel-address"))) void call(void (*kernel)(Parameters...), const char* buffer) {
  unsigned long end = 0;
  [[maybe_unused]] const auto next = [&](unsigned long size, unsigned long alignment) {
    end = (end + alignment - 1) / alignment * alignment + size;
    return buffer + end - size;
  };
  struct Call {
    Call(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  };
  // Braces, because they evaluate from left to right.
  Call{kernel, *reinterpret_cast<const Parameters*>(next(sizeof(Parameters), alignof(Parameters)))...};
}
}  // namespace sim
