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
#define EXTENSION(name, type, instruction)                                    \
  INLINE vi32 name(const type *p) {                                           \
    vi32 v;                                                                   \
    __asm__(instruction " %1, %0" : "=v"(v) : "m"(*(const type(*)[LANES])p)); \
    return v;                                                                 \
  }
EXTENSION(extend_bytes, u8, "vpmovzxbd")
EXTENSION(extend_signed_bytes, i8, "vpmovsxbd")
EXTENSION(extend_words, u16, "vpmovzxwd")
EXTENSION(extend_halves, f16, "vcvtph2ps")
#define stream_f32(p) load(p)
#define stream_bf16(p) (vec)((vu32)extend_words(p) << 16)
#define stream_f16(p) (vec) extend_halves(p)
#define stream_i8(p) CONVERT(extend_signed_bytes(p), vec)
#define stream_u8(p) CONVERT(extend_bytes(p), vec)
INLINE vec widen(const element *p) { return OF_TYPE(stream_, STREAMED)(p); }
#else
INLINE vi32 extend_bytes(const u8 *p) { return load_u8(p, 1, LANES); }
INLINE vec widen(const element *p) { return widen_some(p, LANES); }
#endif

#define fit_f32(x) (x)
#define store_rounded(p, x, count) OF_TYPE(store_, STREAMED)(p, 1, OF_TYPE(fit_, STREAMED)(x), count)

// Or gcc would load it again for each use.
INLINE vec in_register(vec x) {
#if defined(AVX512) || defined(AVX2)
  __asm__("" : "+v"(x));
#endif
  return x;
}

// The lanes of `x` and then `y`, in an order that is known when compiling.
INLINE vec pick(vec x, vec y, vi32 order) {
#ifdef __clang__
  vec picked;
  UNROLLED EACH_LANE(LANES) picked[lane] = order[lane] < LANES ? x[order[lane] % LANES] : y[order[lane] % LANES];
  return picked;
#else
  return __builtin_shuffle(x, y, order);
#endif
}

INLINE vec every_other(vec x, vec y, const int first) { return pick(x, y, 2 * LANE_NUMBERS + first); }

// `x` in the lanes whose number lacks the bit `span`, and `y` in the others.
INLINE vec alternate(vec x, vec y, const int span) {
  return pick(x, y, LANE_NUMBERS + (((LANE_NUMBERS & span) != 0) & LANES));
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
