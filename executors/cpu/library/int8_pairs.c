// A reader for products of int8 matrices. Each element of its block is two int16, which are neighbours in the sum.
#include "storage.h"

typedef int8_t pair_bytes __attribute__((vector_size(2 * LANES)));
typedef int16_t pair_halves __attribute__((vector_size(4 * LANES)));

// The element e stands for the bytes at `e * scale` and `apart` further on. The scale is 2 only if they are adjacent.
int kernel(const word *a, float *block, i64 stride, i64 start, i64 step, i64 rows, i64 columns) {
  const i64 scale = a[2].i, apart = a[3].i;
  for (const i8 *row = (const i8 *)a[1].p + start * scale; rows > 0; rows--, row += step * scale, block += stride) {
    i64 j = 0;
    for (; j + LANES <= columns && scale == 2; j += LANES) {
      pair_halves pairs;
#if defined(AVX2) || defined(AVX512)
      __asm__("vpmovsxbw %1, %0" : "=v"(pairs) : "m"(*(const i8(*)[2 * LANES])(row + 2 * j)));
#else
      pair_bytes bytes;
      __builtin_memcpy(&bytes, row + 2 * j, sizeof bytes);
      pairs = CONVERT(bytes, pair_halves);
#endif
      store_i32(block + j, 1, (vi32)pairs, LANES);
    }
    for (; j + LANES <= columns; j += LANES)
      store_i32(block + j, 1, (load_i8(row + j, 1, LANES) & 0xffff) | load_i8(row + j + apart, 1, LANES) * 65536, LANES);
    for (; j < columns; j++) ((i32 *)block)[j] = (row[j * scale] & 0xffff) | row[j * scale + apart] * 65536;
  }
  return 0;
}
