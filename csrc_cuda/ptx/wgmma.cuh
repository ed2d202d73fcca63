// Tensor-core instructions of a warpgroup (sm_90a): 64 rows by kColumns by 32 bytes of K, the columns read
// from shared memory, and the rows from there or from registers. Each of the four warps gets 16 rows of the
// sums.
#pragma once
#include "ptx/accumulator.cuh"

constexpr int kWarpgroupThreads = 4 * kWarpSize;

// Says where an operand lies, in lines of 128 bytes with the copy engine's 128-byte swizzle. Groups of eight
// lines follow each other. Where the lines run along M or N, the next 64 of those are `block_bytes` further
// on.
INLINE u64 matrix_descriptor(u32 address, u32 block_bytes) {
  constexpr u64 kSwizzle128 = 1ull << 62, kGroupBytes = 1024;
  return kSwizzle128 | kGroupBytes / 16 << 32 | block_bytes / 16 << 16 | address % (1 << 18) / 16;
}

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kGroupsLeft>
INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kGroupsLeft) : "memory");
}

// By a whole warpgroup: its registers for each thread. What one takes, another must give up.
template <int kCount>
INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Keeps the compiler from moving uses of the sums to before the wait that completes them.
INLINE void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
INLINE void pin(int& sum) { asm volatile("" : "+r"(sum)::"memory"); }

// PTX names every register. Operands 0 to 2 are the descriptors and whether to add, and the sums follow.
#define FRAGMENT(c, j) c(d[j].value[0]), c(d[j].value[1]), c(d[j].value[2]), c(d[j].value[3])
#define TWO_FRAGMENTS(c, j) FRAGMENT(c, j), FRAGMENT(c, j + 1)
#define REGISTERS_16 "%3, %4, %5, %6, %7, %8, %9, %10"
#define REGISTERS_32 REGISTERS_16 ", %11, %12, %13, %14, %15, %16, %17, %18"
#define REGISTERS_48 REGISTERS_32 ", %19, %20, %21, %22, %23, %24, %25, %26"
#define REGISTERS_64 REGISTERS_48 ", %27, %28, %29, %30, %31, %32, %33, %34"
#define REGISTERS_80 REGISTERS_64 ", %35, %36, %37, %38, %39, %40, %41, %42"
#define REGISTERS_96 REGISTERS_80 ", %43, %44, %45, %46, %47, %48, %49, %50"
#define REGISTERS_112 REGISTERS_96 ", %51, %52, %53, %54, %55, %56, %57, %58"
#define REGISTERS_128 REGISTERS_112 ", %59, %60, %61, %62, %63, %64, %65, %66"
#define REGISTERS_144 REGISTERS_128 ", %67, %68, %69, %70, %71, %72, %73, %74"
#define REGISTERS_160 REGISTERS_144 ", %75, %76, %77, %78, %79, %80, %81, %82"
#define REGISTERS_176 REGISTERS_160 ", %83, %84, %85, %86, %87, %88, %89, %90"
#define REGISTERS_192 REGISTERS_176 ", %91, %92, %93, %94, %95, %96, %97, %98"
#define REGISTERS_208 REGISTERS_192 ", %99, %100, %101, %102, %103, %104, %105, %106"
#define REGISTERS_224 REGISTERS_208 ", %107, %108, %109, %110, %111, %112, %113, %114"
#define REGISTERS_240 REGISTERS_224 ", %115, %116, %117, %118, %119, %120, %121, %122"
#define REGISTERS_256 REGISTERS_240 ", %123, %124, %125, %126, %127, %128, %129, %130"
#define SUMS_16(c) TWO_FRAGMENTS(c, 0)
#define SUMS_32(c) SUMS_16(c), TWO_FRAGMENTS(c, 2)
#define SUMS_48(c) SUMS_32(c), TWO_FRAGMENTS(c, 4)
#define SUMS_64(c) SUMS_48(c), TWO_FRAGMENTS(c, 6)
#define SUMS_80(c) SUMS_64(c), TWO_FRAGMENTS(c, 8)
#define SUMS_96(c) SUMS_80(c), TWO_FRAGMENTS(c, 10)
#define SUMS_112(c) SUMS_96(c), TWO_FRAGMENTS(c, 12)
#define SUMS_128(c) SUMS_112(c), TWO_FRAGMENTS(c, 14)
#define SUMS_144(c) SUMS_128(c), TWO_FRAGMENTS(c, 16)
#define SUMS_160(c) SUMS_144(c), TWO_FRAGMENTS(c, 18)
#define SUMS_176(c) SUMS_160(c), TWO_FRAGMENTS(c, 20)
#define SUMS_192(c) SUMS_176(c), TWO_FRAGMENTS(c, 22)
#define SUMS_208(c) SUMS_192(c), TWO_FRAGMENTS(c, 24)
#define SUMS_224(c) SUMS_208(c), TWO_FRAGMENTS(c, 26)
#define SUMS_240(c) SUMS_224(c), TWO_FRAGMENTS(c, 28)
#define SUMS_256(c) SUMS_240(c), TWO_FRAGMENTS(c, 30)

#define DEFINE_WGMMA_OF(n, Format, Sum, constraint, shape_and_types, tail)                           \
  template <int kTransposedA, int kTransposedB>                                                      \
  INLINE void wgmma(Format, Accumulator<Sum>(&d)[n / 8], u64 a, u64 b, int adds) {                   \
    asm volatile(                                                                                    \
        "{ .reg .pred p; setp.ne.b32 p, %2, 0; wgmma.mma_async.sync.aligned.m64n" #n shape_and_types \
        " {" REGISTERS_##n "}, %0, %1, p" tail "; }"                                                 \
        : "+l"(a), "+l"(b), "+r"(adds), SUMS_##n(constraint)                                         \
        : "n"(kTransposedA), "n"(kTransposedB));                                                     \
  }
#define DEFINE_WGMMA(n, transposes)                                                 \
  DEFINE_WGMMA_OF(n, Fp16, float, "+f", "k16.f32.f16.f16", ", 1, 1, " transposes)   \
  DEFINE_WGMMA_OF(n, Bf16, float, "+f", "k16.f32.bf16.bf16", ", 1, 1, " transposes) \
  DEFINE_WGMMA_OF(n, Int8, int, "+r", "k32.s32.s8.s8", "")                          \
  DEFINE_WGMMA_OF(n, E4m3, float, "+f", "k32.f32.e4m3.e4m3", ", 1, 1")

// With the rows in registers, as mma's A. Those must stay as they are until the wait.
#define DEFINE_WGMMA_OF_REGISTERS(n, Format, type, rows)                                        \
  INLINE void wgmma(Format, Accumulator<float>(&d)[n / 8], uint4 a, u64 b, int adds) {          \
    u32 unused = 0;                                                                             \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; wgmma.mma_async.sync.aligned.m64n" #n   \
                 "k16.f32." type "." type " {" REGISTERS_##n "}, {" rows "}, %1, p, 1, 1, 0; }" \
                 : "+r"(unused), "+l"(b), "+r"(adds), SUMS_##n("+f")                            \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w));                                     \
  }
#define DEFINE_WGMMA_FROM_REGISTERS(n, rows) \
  DEFINE_WGMMA_OF_REGISTERS(n, Fp16, "f16", rows) DEFINE_WGMMA_OF_REGISTERS(n, Bf16, "bf16", rows)

DEFINE_WGMMA_FROM_REGISTERS(16, "%11, %12, %13, %14")
DEFINE_WGMMA_FROM_REGISTERS(32, "%19, %20, %21, %22")
DEFINE_WGMMA_FROM_REGISTERS(48, "%27, %28, %29, %30")
DEFINE_WGMMA_FROM_REGISTERS(64, "%35, %36, %37, %38")
DEFINE_WGMMA_FROM_REGISTERS(80, "%43, %44, %45, %46")
DEFINE_WGMMA_FROM_REGISTERS(96, "%51, %52, %53, %54")
DEFINE_WGMMA_FROM_REGISTERS(128, "%67, %68, %69, %70")
DEFINE_WGMMA_FROM_REGISTERS(144, "%75, %76, %77, %78")
DEFINE_WGMMA_FROM_REGISTERS(160, "%83, %84, %85, %86")
DEFINE_WGMMA_FROM_REGISTERS(176, "%91, %92, %93, %94")
DEFINE_WGMMA_FROM_REGISTERS(192, "%99, %100, %101, %102")
DEFINE_WGMMA_FROM_REGISTERS(208, "%107, %108, %109, %110")
DEFINE_WGMMA_FROM_REGISTERS(224, "%115, %116, %117, %118")
DEFINE_WGMMA_FROM_REGISTERS(240, "%123, %124, %125, %126")
DEFINE_WGMMA_FROM_REGISTERS(256, "%131, %132, %133, %134")

DEFINE_WGMMA(16, "%11, %12")
DEFINE_WGMMA(32, "%19, %20")
DEFINE_WGMMA(48, "%27, %28")
DEFINE_WGMMA(64, "%35, %36")
DEFINE_WGMMA(80, "%43, %44")
DEFINE_WGMMA(96, "%51, %52")
DEFINE_WGMMA(112, "%59, %60")
DEFINE_WGMMA(128, "%67, %68")
DEFINE_WGMMA(144, "%75, %76")
DEFINE_WGMMA(160, "%83, %84")
DEFINE_WGMMA(176, "%91, %92")
DEFINE_WGMMA(192, "%99, %100")
DEFINE_WGMMA(208, "%107, %108")
DEFINE_WGMMA(224, "%115, %116")
DEFINE_WGMMA(240, "%123, %124")
DEFINE_WGMMA(256, "%131, %132")
