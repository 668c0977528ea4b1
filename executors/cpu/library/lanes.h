// What the library kernels need of float vectors, beyond what fused kernels do.
#pragma once
#include "vectors.h"

#define UNROLLED _Pragma("GCC unroll 16")

typedef vf32 vec;
typedef vf32 unaligned_vec __attribute__((aligned(2)));  // a pair of bfloat16 may stand for a float

#define FOUR_ALTERNATE(n) n, n + 2, n + 4, n + 6
#if LANES == 16
#define LOW_HALVES 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define HIGH_HALVES 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#define EVERY_OTHER(n) FOUR_ALTERNATE(n), FOUR_ALTERNATE(n + 8), FOUR_ALTERNATE(n + 16), FOUR_ALTERNATE(n + 24)
#elif LANES == 8
#define LOW_HALVES 0, 8, 1, 9, 2, 10, 3, 11
#define HIGH_HALVES 4, 12, 5, 13, 6, 14, 7, 15
#define EVERY_OTHER(n) FOUR_ALTERNATE(n), FOUR_ALTERNATE(n + 8)
#else
#define LOW_HALVES 0, 4, 1, 5
#define HIGH_HALVES 2, 6, 3, 7
#define EVERY_OTHER FOUR_ALTERNATE
#endif

#ifdef __clang__
#define INTERLEAVE(x, y, ...) __builtin_shufflevector(x, y, __VA_ARGS__)
#else
#define INTERLEAVE(x, y, ...) __builtin_shuffle(x, y, (vi32){__VA_ARGS__})
#endif

INLINE i64 ceil_div(i64 x, i64 y) { return (x + y - 1) / y; }
INLINE i64 round_up(i64 x, i64 y) { return ceil_div(x, y) * y; }

INLINE vec load(const float *p) { return *(const unaligned_vec *)p; }
INLINE void store(float *p, vec x) { *(unaligned_vec *)p = x; }

// Or gcc may load it again for each use.
INLINE vec kept_in_register(vec x) {
#if defined(AVX512) || defined(AVX2)
  __asm__("" : "+v"(x));
#endif
  return x;
}

// The first `count` lanes, with zeros in the rest. Nothing past them is touched. Any count is allowed.
INLINE vec load_some(const float *p, i64 count) {
  if (count >= LANES) return load(p);
#if LANES == 16
  return __builtin_ia32_loadups512_mask((const void *)p, (vec){0}, (1 << most(count, 0)) - 1);
#elif LANES == 8
  return __builtin_ia32_maskloadps256((const void *)p, first_lanes(count));
#else
  return (vec){count > 0 ? p[0] : 0, count > 1 ? p[1] : 0, count > 2 ? p[2] : 0, 0};
#endif
}

INLINE void store_some(float *p, vec x, i64 count) {
  if (count >= LANES) return store(p, x);
#if LANES == 16
  __builtin_ia32_storeups512_mask((void *)p, x, (1 << most(count, 0)) - 1);
#elif LANES == 8  // a masked store takes some of AMD's processors twenty cycles
  const float *from = (const float *)&x;
  UNROLLED for (int piece = 4; piece; piece /= 2)
    if (most(count, 0) & piece) __builtin_memcpy(p, from, 4 * piece), p += piece, from += piece;
#else
  for (int lane = 0; lane < count; lane++) p[lane] = x[lane];
#endif
}

// Each round of interleaving rotates the bits of an element's position by one.
INLINE void transpose(vec square[LANES]) {
  UNROLLED for (int round = 1; round < LANES; round *= 2) {
    vec next[LANES];
    UNROLLED for (int i = 0; i < LANES / 2; i++) {
      const vec x = square[i], y = square[i + LANES / 2];
#if LANES == 8  // only the first round crosses the middle of a register, which takes an instruction of its own
      next[2 * i] =
          round == 1 ? INTERLEAVE(x, y, 0, 1, 2, 3, 8, 9, 10, 11) : INTERLEAVE(x, y, 0, 8, 1, 9, 4, 12, 5, 13);
      next[2 * i + 1] =
          round == 1 ? INTERLEAVE(x, y, 4, 5, 6, 7, 12, 13, 14, 15) : INTERLEAVE(x, y, 2, 10, 3, 11, 6, 14, 7, 15);
#else
      next[2 * i] = INTERLEAVE(x, y, LOW_HALVES), next[2 * i + 1] = INTERLEAVE(x, y, HIGH_HALVES);
#endif
    }
    UNROLLED for (int i = 0; i < LANES; i++) square[i] = next[i];
  }
}

// The calling thread's part of `count` equal tasks.
typedef struct {
  i64 begin, end;
} range;

INLINE range my_share(i64 count) {
  const i64 me = omp_get_thread_num(), team = omp_get_num_threads();
  return (range){count * me / team, count * (me + 1) / team};
}
