// Vector types and their basic operations, for gcc and clang on any processor.
//
// Every vector has LANES lanes. There are four kinds: f32, f64, i32 and i64. Half-precision floats are held as f32,
// narrow integers as i32, and bools as i32 masks of 0 or -1. Instructions are named directly where a compiler would
// not find them, because immintrin.h alone takes longer to parse than a kernel takes to build.
#pragma once
#include "abi.h"

#define INLINE static inline __attribute__((always_inline, unused))
#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define EACH_LANE(count) for (int lane = 0; lane < (count); lane++)
#define CONVERT __builtin_convertvector
#define INF __builtin_inf()
#define QUIET_NAN __builtin_nan("")

// A kernel that computes in 64 bits is built with WIDE. It has half the lanes, so that each vector fits a register.
#ifdef WIDE
#undef LANES
#if defined(__AVX512F__)
#define LANES 8
#elif defined(__AVX__)
#define LANES 4
#else
#define LANES 2
#endif
#endif

// These say which instructions suit a vector of 32-bit lanes.
#if defined(__AVX512BW__) && defined(__AVX512VL__) && defined(__AVX512DQ__) && LANES == 16
#define AVX512
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__) && LANES == 8
#define AVX2
#endif

typedef float f32;
typedef double f64;
typedef int8_t i8;
typedef uint8_t u8;
typedef int16_t i16;
typedef uint16_t u16;
typedef int32_t i32;
typedef uint32_t u32;
typedef int64_t i64;
#define VECTOR(type) typedef type v##type __attribute__((vector_size(LANES * sizeof(type))));
VECTOR(f32) VECTOR(f64) VECTOR(i8) VECTOR(u8) VECTOR(i16) VECTOR(u16) VECTOR(i32) VECTOR(u32) VECTOR(i64)

#if LANES == 16
#define LANE_NUMBERS ((vi32){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
#elif LANES == 8
#define LANE_NUMBERS ((vi32){0, 1, 2, 3, 4, 5, 6, 7})
#elif LANES == 4
#define LANE_NUMBERS ((vi32){0, 1, 2, 3})
#else
#define LANE_NUMBERS ((vi32){0, 1})
#endif

#ifdef __clang__
// The lanes of `v` in the order `order`, which is known when compiling.
INLINE vi32 shuffle(vi32 v, vi32 order) {
  vi32 shuffled;
  EACH_LANE(LANES) shuffled[lane] = v[order[lane]];
  return shuffled;
}
#else
#define shuffle __builtin_shuffle
#endif

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 most(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 floor_divide(i64 a, i64 b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }
INLINE i64 floor_modulo(i64 a, i64 b) { return a - floor_divide(a, b) * b; }

// A number that chooses between vectors. With AVX-512, gcc 12 crashes if it can see that this is a test of a sign.
INLINE i32 choice(i32 condition) {
  __asm__("" : "+r"(condition));
  return condition;
}

// The mask of the first `count` lanes, for any count.
INLINE vi32 first_lanes(i64 count) { return LANE_NUMBERS < (i32)most(least(count, LANES), 0); }

INLINE int any_lane(vi32 mask) {
#if defined(AVX512)
  return __builtin_ia32_cvtd2mask512(mask);
#elif defined(AVX2)
  return __builtin_ia32_movmskps256((vf32)mask);
#else
  int found = 0;
  EACH_LANE(LANES) found |= mask[lane];
  return found;
#endif
}

#define COMPARE(name, type, op) INLINE vi32 name##_##type(v##type a, v##type b) { return CONVERT(a op b, vi32); }

// Subtracting zero spreads a number over the lanes and keeps the sign of -0.0, which adding zero would lose.
#define BASICS(type, bits)                                                            \
  COMPARE(eq, type, ==) COMPARE(ne, type, !=) COMPARE(lt, type, <) COMPARE(le, type, <=) \
  INLINE v##type splat_##type(type x) { return x - (v##type){0}; }                    \
  INLINE v##type blend_##type(v##bits mask, v##type a, v##type b) {                   \
    return (v##type)((mask & (v##bits)a) | (~mask & (v##bits)b));                     \
  }                                                                                   \
  INLINE v##type where_##type(vi32 mask, v##type a, v##type b) { return blend_##type(CONVERT(mask, v##bits), a, b); } \
  INLINE v##type keep_##type(v##type v, int count, type rest) {                       \
    return LIKELY(count == LANES) ? v : where_##type(LANE_NUMBERS < count, v, splat_##type(rest)); \
  }
BASICS(f32, i32) BASICS(i32, i32) BASICS(f64, i64) BASICS(i64, i64)

// `b` where it is greater (or less) than `a`, else `a`: so a NaN in `a` stays, and one in `b` is lost.
#define BOUNDS(type, bits)                                                                         \
  INLINE v##type raise_##type(v##type a, v##type b) { return blend_##type((v##bits)(a < b), b, a); } \
  INLINE v##type lower_##type(v##type a, v##type b) { return blend_##type((v##bits)(b < a), b, a); }
BOUNDS(f64, i64) BOUNDS(i32, i32) BOUNDS(i64, i64)
#if defined(AVX512) || defined(AVX2)
INLINE vf32 raise_f32(vf32 a, vf32 b) { vf32 r; __asm__("vmaxps %1, %2, %0" : "=v"(r) : "v"(a), "v"(b)); return r; }
INLINE vf32 lower_f32(vf32 a, vf32 b) { vf32 r; __asm__("vminps %1, %2, %0" : "=v"(r) : "v"(a), "v"(b)); return r; }
#else
BOUNDS(f32, i32)
#endif

// maximum and minimum keep a NaN from either side. The lanes of a reduction are folded in halves, in a fixed order.
#define EXTREME(name, bound, type, bits)                               \
  INLINE v##type name##_##type(v##type a, v##type b) {                 \
    return blend_##type((v##bits)(b != b), b, bound##_##type(a, b));   \
  }
#define EXTREMES(type, bits)                                           \
  INLINE v##type add_##type(v##type a, v##type b) { return a + b; }    \
  EXTREME(maximum, raise, type, bits) EXTREME(minimum, lower, type, bits)
EXTREMES(f32, i32) EXTREMES(f64, i64) EXTREMES(i32, i32) EXTREMES(i64, i64)

#define FOLD_STEP(op, type, span) if (span < LANES) v = op##_##type(v, (v##type)shuffle((vi32)v, LANE_NUMBERS ^ span));
#define FOLD_32(op, type)                                                                                  \
  INLINE type fold_##op##_##type(v##type v) {                                                              \
    FOLD_STEP(op, type, 8) FOLD_STEP(op, type, 4) FOLD_STEP(op, type, 2) FOLD_STEP(op, type, 1)            \
    return v[0];                                                                                           \
  }
#define FOLD_64(op, type, combined)                                                                        \
  INLINE type fold_##op##_##type(v##type v) {                                                              \
    type a = v[0];                                                                                         \
    for (int lane = 1; lane < LANES; lane++) { const type b = v[lane]; a = combined; }                     \
    return a;                                                                                              \
  }
#define FOLDS_32(type) FOLD_32(add, type) FOLD_32(maximum, type) FOLD_32(minimum, type)
#define FOLDS_64(type)                                                       \
  FOLD_64(add, type, a + b) FOLD_64(maximum, type, b > a || b != b ? b : a) \
  FOLD_64(minimum, type, b < a || b != b ? b : a)
FOLDS_32(f32) FOLDS_32(i32) FOLDS_64(f64) FOLDS_64(i64)

// a * b + c, rounded once. Kernels are built with contraction off, so this is the only place where that happens.
INLINE vf32 fma_f32(vf32 a, vf32 b, vf32 c) {
#if defined(__clang__) && __clang_major__ >= 17
  return __builtin_elementwise_fma(a, b, c);
#elif defined(AVX512)
  return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
#elif defined(AVX2)
  return __builtin_ia32_vfmaddps256(a, b, c);
#elif defined(__aarch64__) && LANES == 4
  __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
  return c;
#else
  return CONVERT(CONVERT(a, vf64) * CONVERT(b, vf64) + CONVERT(c, vf64), vf32);
#endif
}
