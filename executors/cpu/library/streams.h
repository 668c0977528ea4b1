// What the kernels that stream memory share: elements of the type STREAMED, widened to float32 as they are loaded.
#pragma once
#include "lanes.h"
#include "storage.h"

#ifndef STREAMED
#define STREAMED f32
#endif
#define PASTE(a, b) a##b
#define OF_TYPE(prefix, type) PASTE(prefix, type)

typedef u16 bf16, f16;
typedef STREAMED element;

#define CACHE_LINE 64

// The first `count` elements, with zeros in the other lanes. Any count is allowed.
INLINE vec widen_some(const element *p, i64 count) {
  return CONVERT(OF_TYPE(load_, STREAMED)(p, 1, most(least(count, LANES), 0)), vec);
}

// Straight from memory, an extension is one operation.
#if defined(AVX512) || defined(AVX2)
#define EXTENSION(type, instruction, result)                                    \
  INLINE vec stream_##type(const type *p) {                                      \
    vi32 v;                                                                     \
    __asm__(instruction " %1, %0" : "=v"(v) : "m"(*(const type(*)[LANES])p));   \
    return result;                                                              \
  }
EXTENSION(bf16, "vpmovzxwd", (vec)((vu32)v << 16))
EXTENSION(f16, "vcvtph2ps", (vec)v)
EXTENSION(i8, "vpmovsxbd", CONVERT(v, vec))
EXTENSION(u8, "vpmovzxbd", CONVERT(v, vec))
#define stream_f32 load
#define widen OF_TYPE(stream_, STREAMED)
#else
#define widen(p) widen_some(p, LANES)
#endif

#define fit_f32(x) (x)
#define rounded(x) OF_TYPE(fit_, STREAMED)(x)

// Or gcc would load it again for each use.
INLINE vec in_register(vec x) {
#if defined(AVX512) || defined(AVX2)
  __asm__("" : "+v"(x));
#endif
  return x;
}

// `x` in the lanes whose number lacks the bit `span`, and `y` in the others.
INLINE vec alternate(vec x, vec y, const int span) {
#ifdef __clang__
  return where_f32((LANE_NUMBERS & span) != 0, y, x);
#else
  return __builtin_shuffle(x, y, LANE_NUMBERS + (((LANE_NUMBERS & span) != 0) & LANES));
#endif
}

// Halves the number of vectors, by adding the lanes that are `span` apart.
INLINE void merge_pairs(vec *v, const int count, const int span) {
  if (span >= LANES) return;
  UNROLLED for (int i = 0; i < count; i += 2 * span) {
    const vec x = v[i], y = v[span < count ? i + span : i];
    v[i] = alternate(x, y, span) + (vec)shuffle((vi32)alternate(y, x, span), LANE_NUMBERS ^ span);
  }
}

// Lane i gets the sum of the lanes of v[i]. `count` is a power of two, and at most LANES. The array is used up.
INLINE vec lane_sums(vec *v, const int count) {
  merge_pairs(v, count, 1), merge_pairs(v, count, 2), merge_pairs(v, count, 4), merge_pairs(v, count, 8);
  return v[0];
}
