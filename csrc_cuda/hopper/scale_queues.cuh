// How a lane of the Hopper kernel loads one row's group scales ahead of the lines that need them.
//
// `of_line` must be called for each line in turn, and gives one word. `of_run` picks from that what the
// decoder needs for one of the line's four runs of 32 values.
#pragma once
#include "formats/decoder.cuh"
#include "hopper/work.cuh"

constexpr int kDecodedLine = 128;  // values of K

// For short groups, whose scales fill a word in each line. The lane at place t loads those of every fourth
// line from t on, four lines ahead, and passes them round its quad.
template <class Decoder>
class ByteScaleQueue {
  static_assert(Decoder::kScaleBytes == 1 && 4 * Decoder::kGroup == kDecodedLine, "a line takes four bytes");

 public:
  INLINE ByteScaleQueue(const Scale& scale, const WarpTile& tile, int half) : scale(scale) {
    const int group = 4 * (tile.first_line + lane_index() % 4);
    from = scale.address(tile.lane_row(half), group);
    left = tile.k / Decoder::kGroup - group;
    fetch();
  }

  INLINE u32 of_line(int line) {
    if (line % 4 == 0) {
      current = fetched[0] | fetched[1] << 8 | fetched[2] << 16 | fetched[3] << 24;
      fetch();
    }
    return __shfl_sync(~0u, current, line, 4);
  }

  static INLINE u32 of_run(u32 word, int run) { return permute_bytes(word, 0, 0x4440 + run); }

 private:
  INLINE void fetch() {
    fetched[0] = fetched[1] = fetched[2] = fetched[3] = 0;
    if (left >= 4 && scale.block_stride == 1 && u64(from) % 4 == 0) {
      fetched[0] = load_element<4>(from);
    } else if (left > 0) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i < left) fetched[i] = load_element<1>(from + i * scale.block_stride);
      }
    }
    from += 16 * scale.block_stride, left -= 16;
  }

  const Scale& scale;
  const char* from;
  int left;
  u32 current = 0, fetched[4];
};

// For groups of a line each, or no groups. It loads one line ahead.
template <class Decoder>
class LineScaleQueue {
  static_assert(Decoder::kGroup == 0 || Decoder::kGroup == kDecodedLine, "a line takes one word");

 public:
  INLINE LineScaleQueue(const Scale& scale, const WarpTile& tile, int half)
      : scale(scale), tile(tile), row(tile.lane_row(half)), next(fetch(0)) {}

  INLINE u32 of_line(int line) {
    const u32 now = next;
    next = fetch(line + 1);
    return now;
  }

  static INLINE u32 of_run(u32 word, int /*run*/) { return word; }

 private:
  // With more splits than lines, even the first may lie past the end of K.
  INLINE u32 fetch(int line) const {
    return Decoder::load_scales(scale, row, min(tile.first_line + line, (tile.k - 1) / kDecodedLine));
  }

  const Scale& scale;
  const WarpTile& tile;
  int row;
  u32 next;
};

template <class Decoder>
using ScaleQueue =
    Either<Decoder::kGroup % kDecodedLine == 0, LineScaleQueue<Decoder>, ByteScaleQueue<Decoder>>;
