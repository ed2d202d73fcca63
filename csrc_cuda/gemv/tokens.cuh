// How RowSums (gemv/rows.cuh) comes by the activations that go with one vector of weights.
//
//   load(...)      starts to load them; without that they are zeros
//   values()       gives them as `TokenValues`
//   kWholeWarps    whether all lanes of a warp must call that together
#pragma once
#include "epilogue/matrix.cuh"
#include "formats/decoder.cuh"
#include "formats/encoder.cuh"
#include "quantize/team.cuh"

template <int kVectors>
struct TokenValues {
  uint4 codes[kVectors];
  GroupScales scales;
};

// They are in memory as the decoder A takes them.
template <class A, class B>
struct StoredTokens {
  static constexpr int kVectors = B::kPerVector / A::kPerVector;
  static constexpr bool kWholeWarps = false;

  TokenValues<kVectors> loaded = {};

  template <class Epilogue>
  INLINE void load(const uint4* row, int vector, const Epilogue& epilogue, int token) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) loaded.codes[i] = load_global(row + vector * kVectors + i);
    if constexpr (A::kGroup > 0)
      loaded.scales = A::load_scales(epilogue.scales.inner_a, token, first_group<A>(vector));
  }

  INLINE TokenValues<kVectors> values() const { return loaded; }
};

// They are 16-bit floats, which every block quantises to bytes again, with a scale for each block of K. For
// so few tokens that is quicker than a launch of its own.
template <class Input, class Encoder>
struct QuantizedTokens {
  static constexpr bool kWholeWarps = true;
  static constexpr int kGroupLanes = kScaleBlock / kVectorBytes;

  uint4 floats[2] = {};

  template <class Epilogue>
  INLINE void load(const uint4* row, int vector, const Epilogue&, int /*token*/) {
    floats[0] = load_global(row + 2 * vector), floats[1] = load_global(row + 2 * vector + 1);
  }

  INLINE TokenValues<1> values() const {
    const u32 largest = max(largest_of_vector<Input>(floats[0]), largest_of_vector<Input>(floats[1]));
    const Encoder encoder({largest_of_lanes(largest, kGroupLanes)}, kHalfFormat<Input>, Destination{});
    const u64 first = encoder.stored(Matrix::widened<Input>(floats[0])),
              second = encoder.stored(Matrix::widened<Input>(floats[1]));
    return {{{u32(first), u32(first >> 32), u32(second), u32(second >> 32)}},
            {__float_as_uint(encoder.scale)}};
  }
};
