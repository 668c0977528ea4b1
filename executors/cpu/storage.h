// Loads and stores of each dtype, between memory and the four kinds of vector. They touch `count` elements, no more.
#pragma once
#include "vectors.h"

// Reading and writing the lanes of a mask. The elements of the others need not exist.
#define MASKED(type, read, write)                                                                         \
  INLINE v##type read_some_##type(const type *p, vi32 mask) { return (v##type)read; }                     \
  INLINE void write_some_##type(type *p, v##type v, vi32 mask) { write; }
#define UNMASKED(type)                                                                                    \
  INLINE v##type read_some_##type(const type *p, vi32 mask) {                                             \
    v##type v = {0};                                                                                      \
    if (!any_lane(~mask)) __builtin_memcpy(&v, p, sizeof v);                                              \
    else if (any_lane(mask)) EACH_LANE(LANES) if (mask[lane]) v[lane] = p[lane];                          \
    return v;                                                                                             \
  }                                                                                                       \
  INLINE void write_some_##type(type *p, v##type v, vi32 mask) { EACH_LANE(LANES) if (mask[lane]) p[lane] = v[lane]; }

#if defined(AVX512)
typedef char vchar __attribute__((vector_size(LANES)));
#define BITS __builtin_ia32_cvtd2mask512(mask)
MASKED(f32, __builtin_ia32_loadups512_mask(p, (vf32){0}, BITS), __builtin_ia32_storeups512_mask(p, v, BITS))
MASKED(u16, __builtin_ia32_loaddquhi256_mask((const void *)p, (vi16){0}, BITS),
       __builtin_ia32_storedquhi256_mask((void *)p, (vi16)v, BITS))
MASKED(u8, __builtin_ia32_loaddquqi128_mask((const void *)p, (vchar){0}, BITS),
       __builtin_ia32_storedquqi128_mask((void *)p, (vchar)v, BITS))
#elif defined(AVX2)
MASKED(f32, __builtin_ia32_maskloadps256((const void *)p, mask), __builtin_ia32_maskstoreps256((void *)p, mask, v))
UNMASKED(u16) UNMASKED(u8)
#else
UNMASKED(f32) UNMASKED(u16) UNMASKED(u8)
#endif
UNMASKED(f64) UNMASKED(i64)

// `count` elements that lie `stride` apart. Plain moves beat the gather instructions of many processors.
#define EVERY_LANE _Pragma("GCC unroll 16") EACH_LANE(LANES)
#define IS(stride, value) (__builtin_constant_p(stride) && stride == value)
#define MOVES(type)                                                                                       \
  INLINE v##type read_##type(const type *p, i64 stride, int count) {                                      \
    v##type v = {0}, some = {0};                                                                          \
    if (IS(stride, 1)) {                                                                                  \
      if (!LIKELY(count == LANES)) return read_some_##type(p, LANE_NUMBERS < count);                      \
      __builtin_memcpy(&v, p, sizeof v);                                                                  \
    } else if (LIKELY(count == LANES)) {                                                                  \
      EVERY_LANE v[lane] = p[lane * stride];                                                              \
    } else {                                                                                              \
      EACH_LANE(count) some[lane] = p[lane * stride];                                                     \
      return some;                                                                                        \
    }                                                                                                     \
    return v;                                                                                             \
  }                                                                                                       \
  INLINE void write_##type(type *p, i64 stride, v##type v, int count) {                                   \
    if (!IS(stride, 1) && LIKELY(count == LANES)) EVERY_LANE p[lane * stride] = v[lane];                  \
    else if (!IS(stride, 1)) EACH_LANE(count) p[lane * stride] = v[lane];                                 \
    else if (LIKELY(count == LANES)) __builtin_memcpy(p, &v, sizeof v);                                   \
    else write_some_##type(p, v, LANE_NUMBERS < count);                                                   \
  }
MOVES(f32) MOVES(u16) MOVES(u8) MOVES(f64) MOVES(i64)

// Every other float, as in pooling and in interleaved pairs, takes two loads and a shuffle.
INLINE vf32 read_alternate_f32(const f32 *p, int count) {
  const vf32 low = read_f32(p, 1, least(2 * count - 1, LANES));
  const vf32 high = read_some_f32(p + LANES, LANE_NUMBERS < 2 * count - 1 - LANES);
  const vi32 evens = LANE_NUMBERS * 2 & (LANES - 1);
  return where_f32(LANE_NUMBERS < LANES / 2, (vf32)shuffle((vi32)low, evens), (vf32)shuffle((vi32)high, evens));
}

// gcc widens and narrows small integers lane by lane unless it is told the instruction.
#define INSTRUCTION(name, to, from, text) \
  INLINE to name(from v) { to r; __asm__(text : "=v"(r) : "v"(v)); return r; }
#if defined(AVX512)
INSTRUCTION(widen_u8, vi32, vu8, "vpmovzxbd %1, %0")
INSTRUCTION(widen_i8, vi32, vu8, "vpmovsxbd %1, %0")
INSTRUCTION(narrow_u8, vu8, vi32, "vpmovdb %1, %0")
INSTRUCTION(narrow_u16, vu16, vi32, "vpmovdw %1, %0")
#else
#ifdef AVX2  // whose smallest register is twice as wide as a vector of bytes
typedef i64 two_words __attribute__((vector_size(16)));
INSTRUCTION(extend_u8, vi32, two_words, "vpmovzxbd %1, %0")
INSTRUCTION(extend_i8, vi32, two_words, "vpmovsxbd %1, %0")
INLINE vi32 widen_u8(vu8 v) { return extend_u8((two_words){(i64)v}); }
INLINE vi32 widen_i8(vu8 v) { return extend_i8((two_words){(i64)v}); }
#else
INLINE vi32 widen_u8(vu8 v) { return CONVERT(CONVERT(v, vu16), vi32); }
INLINE vi32 widen_i8(vu8 v) { return CONVERT(CONVERT((vi8)v, vi16), vi32); }
#endif
INLINE vu16 narrow_u16(vi32 v) { return CONVERT(v, vu16); }
INLINE vu8 narrow_u8(vi32 v) { return CONVERT(narrow_u16(v), vu8); }
#endif

#if defined(AVX512) || defined(AVX2)
INSTRUCTION(widen_u16, vi32, vu16, "vpmovzxwd %1, %0")
INSTRUCTION(decode_f16, vf32, vu16, "vcvtph2ps %1, %0")
INSTRUCTION(encode_f16, vu16, vf32, "vcvtps2ph $0, %1, %0")
#else
INLINE vi32 widen_u16(vu16 v) { return CONVERT(v, vi32); }

// The fields move to float32's places, and a product mends the exponent's bias, subnormals included.
INLINE vf32 decode_f16(vu16 v) {
  const vi32 bits = widen_u16(v), size = bits & 0x7fff;
  const vi32 scaled = (vi32)((vf32)(size << 13) * 0x1p112f) | ((size >= 0x7c00) & 0x7f800000);
  return (vf32)(scaled | (vi32)((vu32)(bits & 0x8000) << 16));
}

// Below 2^-14 an addition of 0.5 rounds to a subnormal's last place; above, integer arithmetic rounds to even.
INLINE vu16 encode_f16(vf32 v) {
  const vi32 size = (vi32)v & 0x7fffffff, sign = ((vi32)v >> 16) & 0x8000;
  const vi32 small = (vi32)((vf32)size + 0.5f) - 0x3f000000;
  const vi32 normal = lower_i32((size - (112 << 23) + 0xfff + ((size >> 13) & 1)) >> 13, splat_i32(0x7c00));
  return narrow_u16(sign | where_i32(v != v, splat_i32(0x7e00), where_i32(size < (113 << 23), small, normal)));
}
#endif

// Round or wrap a wide value to what a narrow dtype can hold.
INLINE vf32 fit_f16(vf32 v) { return decode_f16(encode_f16(v)); }
INLINE vf32 fit_bf16(vf32 v) {
  const vu32 bits = (vu32)v, rounded = (bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000;
  return where_f32(v != v, splat_f32(QUIET_NAN), (vf32)rounded);
}
INLINE vi32 fit_u8(vi32 v) { return v & 0xff; }
INLINE vi32 fit_i8(vi32 v) { return (vi32)((vu32)v << 24) >> 24; }
INLINE vi32 fit_i16(vi32 v) { return (vi32)((vu32)v << 16) >> 16; }

// A store is given a value that already fits.
#define ACCESS(dtype, stored, held, decoded, encoded)                                                     \
  INLINE held from_##dtype(v##stored v) { return decoded; }                                            \
  INLINE held load_##dtype(const void *p, i64 stride, int count) {                                        \
    return from_##dtype(read_##stored(p, stride, count));                                              \
  }                                                                                                       \
  INLINE held load_some_##dtype(const void *p, vi32 mask) { return from_##dtype(read_some_##stored(p, mask)); } \
  INLINE void store_##dtype(void *p, i64 stride, held v, int count) { write_##stored(p, stride, encoded, count); }
ACCESS(f32, f32, vf32, v, v)
ACCESS(f64, f64, vf64, v, v)
ACCESS(i64, i64, vi64, v, v)
ACCESS(i32, f32, vi32, (vi32)v, (vf32)v)
ACCESS(f16, u16, vf32, decode_f16(v), encode_f16(v))
ACCESS(bf16, u16, vf32, (vf32)((vu32)widen_u16(v) << 16), narrow_u16((vi32)v >> 16))
ACCESS(i16, u16, vi32, fit_i16(widen_u16(v)), narrow_u16(v))
ACCESS(i8, u8, vi32, widen_i8(v), narrow_u8(v))
ACCESS(u8, u8, vi32, widen_u8(v), narrow_u8(v))
ACCESS(bool, u8, vi32, widen_u8(v) != 0, narrow_u8(v & 1))
