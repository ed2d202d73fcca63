// What the architecture being compiled for has. Its row in backends/rocm/archs.py defines the macros, so no
// source asks for an architecture by name.
#pragma once

namespace arch {

constexpr int kWaveSize = GEMMCORE_WAVE_SIZE;
constexpr unsigned kDies = GEMMCORE_DIES;  // each with an L2 of its own
constexpr unsigned kLdsBanks = GEMMCORE_LDS_BANKS;
constexpr int kLdsLoadBytes = GEMMCORE_LDS_LOAD_BYTES;  // that a lane can load straight to LDS

constexpr long kCounterHz = GEMMCORE_COUNTER_HZ;  // of the steady counter

// CDNA's matrix instructions are MFMA. RDNA's are WMMA, with other layouts in each generation.
enum class Matrix { kCdna, kRdna3, kRdna4 };
constexpr Matrix kMatrix = Matrix::GEMMCORE_MATRIX;
constexpr bool kHasMfma = kMatrix == Matrix::kCdna;
constexpr int kMfmaK16 = GEMMCORE_MFMA_K_16;          // the K of the longest 16 x 16 MFMA on 16-bit values
constexpr int kMfmaK8 = GEMMCORE_MFMA_K_8;            // and on int8
constexpr bool kMfmaFlushes = GEMMCORE_MFMA_FLUSHES;  // subnormal 16-bit operands, and subnormal sums
constexpr bool kDot2Flushes = GEMMCORE_DOT2_FLUSHES;
constexpr bool kHasFp4 = GEMMCORE_HAS_FP4;  // the scaled MFMA, and conversions to and from FP4

// The dialect of E4M3 that the matrix instructions read.
enum class Fp8 { kNone, kFnuz, kOcp };
constexpr Fp8 kFp8 = Fp8::GEMMCORE_FP8;

}  // namespace arch
