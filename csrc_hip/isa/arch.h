// What the architecture being compiled for has. Its row in backends/rocm/archs.py defines the macros, so no
// source asks for an architecture by name.
#pragma once

namespace arch {

constexpr int kWaveSize = GEMMCORE_WAVE_SIZE;
constexpr unsigned kDies = GEMMCORE_DIES;  // each with an L2 of its own
constexpr unsigned kLdsBanks = GEMMCORE_LDS_BANKS;
constexpr int kLdsLoadBytes = GEMMCORE_LDS_LOAD_BYTES;  // that a lane can load straight to LDS

constexpr bool kHasMfma = GEMMCORE_HAS_MFMA;          // CDNA's matrix instructions; RDNA has WMMA
constexpr int kMfmaK16 = GEMMCORE_MFMA_K_16;          // the K of the longest 16 x 16 MFMA on 16-bit values
constexpr int kMfmaK8 = GEMMCORE_MFMA_K_8;            // and of the one that is used for 8-bit values
constexpr bool kMfmaFlushes = GEMMCORE_MFMA_FLUSHES;  // subnormal 16-bit operands, and subnormal sums
constexpr bool kHasFp4 = GEMMCORE_HAS_FP4;            // the scaled MFMA, and conversions to FP4

// The dialect of E4M3 that the matrix instructions read.
enum class Fp8 { kNone, kFnuz, kOcp };
constexpr Fp8 kFp8 = Fp8::GEMMCORE_FP8;

}  // namespace arch
