// Loads and stores of each dtype, between memory and the four kinds of vector. They touch `count` elements, no more.
#pragma once
#include "vectors.h"

#define PLAIN_READ(type)                                          \
  INLINE v##type read_##type(const type *p, int count) {          \
    v##type whole, part = {0};                                    \
    if (LIKELY(count == LANES)) {                                 \
      __builtin_memcpy(&whole, p, sizeof whole);                  \
      return whole;                                               \
    }                                                             \
    __builtin_memcpy(&part, p, count * sizeof(type));             \
    return part;                                                  \
  }
#define PLAIN_WRITE(type)                                         \
  INLINE void write_##type(type *p, v##type whole, int count) {   \
    if (LIKELY(count == LANES)) {                                 \
      __builtin_memcpy(p, &whole, sizeof whole);                  \
    } else {                                                      \
      const v##type part = whole;                                 \
      __builtin_memcpy(p, &part, count * sizeof(type));           \
    }                                                             \
  }
#define PLAIN(type) PLAIN_READ(type) PLAIN_WRITE(type)

// The same, with a masked instruction for a part of a vector.
#define MASKED(type, masked_read, masked_write)                   \
  INLINE v##type read_##type(const type *p, int count) {          \
    v##type v;                                                    \
    if (LIKELY(count == LANES)) __builtin_memcpy(&v, p, sizeof v); \
    else v = (v##type)masked_read;                                \
    return v;                                                     \
  }                                                               \
  INLINE void write_##type(type *p, v##type v, int count) {       \
    if (LIKELY(count == LANES)) __builtin_memcpy(p, &v, sizeof v); \
    else masked_write;                                            \
  }

#if defined(AVX512)
typedef char vchar __attribute__((vector_size(LANES)));
#define FIRST_BITS ((1u << count) - 1)
MASKED(f32, __builtin_ia32_loadups512_mask(p, (vf32){0}, FIRST_BITS), __builtin_ia32_storeups512_mask(p, v, FIRST_BITS))
MASKED(u16, __builtin_ia32_loaddquhi256_mask((const void *)p, (vi16){0}, FIRST_BITS),
       __builtin_ia32_storedquhi256_mask((void *)p, (vi16)v, FIRST_BITS))
MASKED(u8, __builtin_ia32_loaddquqi128_mask((const void *)p, (vchar){0}, FIRST_BITS),
       __builtin_ia32_storedquqi128_mask((void *)p, (vchar)v, FIRST_BITS))
#elif defined(AVX2)
MASKED(f32, __builtin_ia32_maskloadps256((const void *)p, LANE_NUMBERS < count),
       __builtin_ia32_maskstoreps256((void *)p, LANE_NUMBERS < count, v))
PLAIN(u16) PLAIN(u8)
#else
PLAIN(f32) PLAIN(u16) PLAIN(u8)
#endif
PLAIN(f64) PLAIN(i64)

// gcc widens and narrows small integers lane by lane unless it is told the instruction.
#define INSTRUCTION(name, to, from, text) \
  INLINE to name(from v) { to r; __asm__(text : "=v"(r) : "v"(v)); return r; }
#if defined(AVX512)
INSTRUCTION(widen_u8, vi32, vu8, "vpmovzxbd %1, %0")
INSTRUCTION(narrow_u8, vu8, vi32, "vpmovdb %1, %0")
INSTRUCTION(narrow_u16, vu16, vi32, "vpmovdw %1, %0")
#else
INLINE vi32 widen_u8(vu8 v) { return CONVERT(CONVERT(v, vu16), vi32); }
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
#define ACCESS(dtype, stored, held, decoded, encoded)                                  \
  INLINE held load_##dtype(const void *p, int count) {                                 \
    const v##stored v = read_##stored(p, count);                                       \
    return decoded;                                                                    \
  }                                                                                    \
  INLINE void store_##dtype(void *p, held v, int count) { write_##stored(p, encoded, count); }
ACCESS(f32, f32, vf32, v, v)
ACCESS(f64, f64, vf64, v, v)
ACCESS(i64, i64, vi64, v, v)
ACCESS(i32, f32, vi32, (vi32)v, (vf32)v)
ACCESS(f16, u16, vf32, decode_f16(v), encode_f16(v))
ACCESS(bf16, u16, vf32, (vf32)((vu32)widen_u16(v) << 16), narrow_u16((vi32)v >> 16))
ACCESS(i16, u16, vi32, fit_i16(widen_u16(v)), narrow_u16(v))
ACCESS(i8, u8, vi32, fit_i8(widen_u8(v)), narrow_u8(v))
ACCESS(u8, u8, vi32, widen_u8(v), narrow_u8(v))
ACCESS(bool, u8, vi32, widen_u8(v) != 0, narrow_u8(v & 1))

// The lanes of `mask`, from floats `stride` apart, of which only those need exist.
INLINE vf32 gather_f32(const f32 *p, i64 stride, vi32 mask) {
  const int adjacent = __builtin_constant_p(stride) && stride == 1, near = stride < INT32_MAX / LANES;
  vf32 v = {0};
#if defined(AVX512)
  const u16 bits = __builtin_ia32_cvtd2mask512(mask);
  if (adjacent) return __builtin_ia32_loadups512_mask(p, v, bits);
  if (LIKELY(near)) return __builtin_ia32_gathersiv16sf(v, p, LANE_NUMBERS * (i32)stride, bits, 4);
#elif defined(AVX2)
  if (adjacent) return __builtin_ia32_maskloadps256((const void *)p, mask);
  if (LIKELY(near)) {
    __asm__("vgatherdps %1, (%2,%3,4), %0" : "+&x"(v), "+&x"(mask) : "r"(p), "x"(LANE_NUMBERS * (i32)stride) : "memory");
    return v;
  }
#endif
  f32 lanes[LANES];
  EACH_LANE(LANES) lanes[lane] = mask[lane] ? p[lane * stride] : 0;
  return load_f32(lanes, LANES);
}

INLINE void scatter_f32(f32 *p, i64 stride, vf32 v, int count) {
#if defined(AVX512)
  if (LIKELY(stride < INT32_MAX / LANES)) {
    __builtin_ia32_scattersiv16sf(p, FIRST_BITS, LANE_NUMBERS * (i32)stride, v, 4);
    return;
  }
#endif
  EACH_LANE(count) p[lane * stride] = v[lane];
}
