// Weights as they are stored, for the kernels that take them by lines (weights/lines.cuh).
#pragma once
#include "weights/lines.cuh"

// Of every 8 values, the instruction wants the lane at place t of its quad to have values 2t and 2t + 1. A
// lane loads just those where they are bytes. With four bits the whole quad reads each vector, and picks from
// it.
template <class Policy, int kLength = kDecodedLine>
class PlainWeights {
  using Queue = ScaleQueue<Policy>;
  static_assert(kLength == kDecodedLine || Policy::kGroup == 0, "the queue counts whole lines");

 public:
  using Decoder = Policy;
  using Shortcut = PlainWeights;
  static constexpr int kRowBytes = kLength / Policy::kPerVector * kVectorBytes;
  static constexpr int kBlock = Decoder::kAppliesScales ? 0 : Decoder::kGroup;
  static constexpr bool kPacked = false, kHasShortcut = false;  // it tests each line's scales instead
  static constexpr float kGain = 1;

  INLINE PlainWeights(const GroupedScale& scale, const WarpTile& tile) : queue(scale, tile) {}

  INLINE void read(u32 address, int line) {
    own = address + swizzled<kRowBytes>(quad_index(), 0) + (Decoder::kBits == 8) * lane_index() % 4 * 2;
    queue.next(line, scales);
    watches[0] = watches[1] = {};
    if constexpr (Decoder::kHasShortcut) {  // each lane of the quad tests one run
      const GroupScales checked[] = {scales[0].of_run(lane_index() % 4), scales[1].of_run(lane_index() % 4)};
      usual = Decoder::are_usual(checked);
    }
  }

  INLINE Runs<2> run(int index) {
    if constexpr (Decoder::kBits == 8) {
      return {{step_of_bytes(2 * index), step_of_bytes(2 * index + 1)}};
    } else {
      // As in the packing, a byte gets a code of the upper row and one of the lower.
      const u32 upper = gather_nibbles(0, index), lower = gather_nibbles(1, index);
      const u32 even = select_bits(0x0f0f0f0f, upper, lower << 4),
                odd = select_bits(0x0f0f0f0f, upper >> 4, lower);
      const uint4 first = Decoder::widen(permute_bytes(even, odd, 0x5410));
      const uint4 second = Decoder::widen(permute_bytes(even, odd, 0x7632));
      return usual ? finished<true>(first, second, index) : finished<false>(first, second, index);
    }
  }

  INLINE float factor(int half, int block) const { return Decoder::factor(scales[half].of_run(block).scale); }

 private:
  INLINE u32 address_of(int half, int vector) const {
    return (own ^ vector * kVectorBytes) + half * 8 * kRowBytes;
  }

  INLINE uint4 step_of_bytes(int step) {
    const auto pair = [&](int i) {
      Words<2> bytes;
      load_shared_words(bytes, address_of(i % 2, step) + i / 2 * 8);
      return Decoder::widen(bytes.of[0], 0);
    };
    uint4 pairs = Decoder::template finished<false>(
        {pair(0), pair(1), pair(2), pair(3)},
        ScalePair::of(scales[0].of_run(step / 2), scales[1].of_run(step / 2)));
    watches[0].see(pairs.x), watches[1].see(pairs.y), watches[0].see(pairs.z), watches[1].see(pairs.w);
    if (step == 2 * kLength / kRunLength - 1)
      pairs.z = watches[0].mended(pairs.z), pairs.w = watches[1].mended(pairs.w);
    return pairs;
  }

  // This lane's eight codes of a run.
  INLINE u32 gather_nibbles(int half, int run) const {
    const uint4 v = load_shared(address_of(half, run));
    const u32 selector = 0x40 + 0x11 * (lane_index() % 4);
    return permute_bytes(permute_bytes(v.x, v.y, selector), permute_bytes(v.z, v.w, selector), 0x5410);
  }

  template <bool kUsual>
  INLINE Runs<2> finished(uint4 first, uint4 second, int run) const {
    const GroupScales upper = scales[0].of_run(run), lower = scales[1].of_run(run);
    const ScalePair pair = ScalePair::of(upper, lower);
    const ScalePair next = Decoder::kHasTwoGroups ? ScalePair::of({upper.other}, {lower.other}) : pair;
    return {
        {Decoder::template finished<kUsual>(first, pair), Decoder::template finished<kUsual>(second, next)}};
  }

  Queue queue;
  typename Queue::Line scales[2] = {};
  typename Decoder::template Watch<false> watches[2];
  u32 own;
  bool usual = false;
};

// Weights that the tensor cores multiply as they are. With one byte to a value, a run is a single step.
template <class Policy>
class StoredWeights {
 public:
  using Decoder = Policy;
  using Shortcut = StoredWeights;
  static constexpr int kSteps = Decoder::To::kBytes, kRowBytes = kDecodedLine * Decoder::To::kBytes;
  // FP8 tensor cores may keep few bits of a sum, so each line's go to fp32 even without scales.
  static constexpr int kBlock = kIsSame<typename Decoder::To, E4m3> ? kDecodedLine : 0;
  static constexpr bool kPacked = false, kHasShortcut = false;
  static constexpr float kGain = 1;

  INLINE StoredWeights(const GroupedScale&, const WarpTile&) {}

  INLINE void read(u32 address, int /*line*/) {
    own = address + swizzled<kRowBytes>(lane_index() % 16, lane_index() / 16);
  }

  INLINE Runs<kSteps> run(int index) const {
    Runs<kSteps> steps;
#pragma unroll
    for (int i = 0; i < kSteps; ++i) steps.of[i] = load_matrices<false>(own ^ (index * kSteps + i) * 32);
    return steps;
  }

  INLINE float factor(int /*half*/, int /*block*/) const { return 1; }

 private:
  u32 own;
};
