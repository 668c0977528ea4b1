// A reader for products of bfloat16 matrices. Each element of its block is two bfloat16, which are neighbours in the sum.
#include "blocks.h"
#include "storage.h"

typedef struct {
  void *function;
  // The element e stands for the numbers at `e * scale` and `apart` further on. The scale is 2 only if they are adjacent.
  i64 scale, apart;
  const u16 *numbers;  // if they are in memory, and not adjacent
  word reader[];       // otherwise, the block function that computes them
} arguments;

#define PIECE 512  // pairs that are computed at once
#define ROWS_AHEAD 4

// Widened, the numbers have zeros in their low halves.
INLINE vec paired(vec first, vec second) { return (vec)((vu32)first >> 16 | (vu32)second); }

static void compute(const arguments *a, float *to, i64 start, i64 count) {
  float wide[2 * PIECE] __attribute__((aligned(64)));
  block_code *const read = a->reader->p;
  if (a->scale == 2) {
    read(a->reader, wide, 0, 2 * start, 0, 1, 2 * count);
    for (i64 j = 0; j < count; j += LANES) {
      const vec x = load(wide + 2 * j), y = load(wide + 2 * j + LANES);
      store_some(to + j, paired(INTERLEAVE(x, y, EVERY_OTHER(0)), INTERLEAVE(x, y, EVERY_OTHER(1))), count - j);
    }
  } else {
    read(a->reader, wide, PIECE, start, a->apart, 2, count);
    for (i64 j = 0; j < count; j += LANES) store_some(to + j, paired(load(wide + j), load(wide + PIECE + j)), count - j);
  }
}

int kernel(const arguments *a, float *block, i64 stride, i64 start, i64 step, i64 rows, i64 columns) {
  for (; rows > 0; rows--, start += step, block += stride) {
    if (!a->numbers) {
      for (i64 j = 0; j < columns; j += PIECE) compute(a, block + j, start + j, least(PIECE, columns - j));
      continue;
    }
    const u16 *first = a->numbers + start, *second = first + a->apart;
    for (i64 j = 0; j < columns; j += LANES) {
      const int count = least(LANES, columns - j);
      __builtin_prefetch(first + ROWS_AHEAD * step + j, 0, 2), __builtin_prefetch(second + ROWS_AHEAD * step + j, 0, 2);
      store_some(block + j, paired(load_bf16(first + j, 1, count), load_bf16(second + j, 1, count)), count);
    }
  }
  return 0;
}
