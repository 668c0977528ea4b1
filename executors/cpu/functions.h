// Vector forms of the mathematical functions. docs/cpu.md gives their error bounds, and how they are measured.
//
// The coefficients are minimax fits of relative error on the reduced ranges named below.
#pragma once
#include "vectors.h"

#define S splat_f32
#define ROUNDER 0x1.8p23f  // adding it rounds to a whole number, which then stands in the low bits

// Adding and removing `whole`, the size from which floats have no fraction, rounds to even.
#define ROUNDING(type, bits, sign, whole)                                                                     \
  INLINE v##type abs_##type(v##type x) { return (v##type)((v##bits)x & ~sign); }                              \
  INLINE v##type signed_##type(v##type size, v##type x) { return (v##type)((v##bits)size | ((v##bits)x & sign)); } \
  INLINE v##type round_##type(v##type x) {                                                                    \
    const v##type size = abs_##type(x);                                                                       \
    return where_##type(lt_##type(size, splat_##type(whole)), signed_##type(size + whole - whole, x), x);     \
  }                                                                                                           \
  INLINE v##type floor_##type(v##type x) {                                                                    \
    const v##type nearest = round_##type(x);                                                                  \
    return where_##type(lt_##type(x, nearest), nearest - 1, nearest);                                         \
  }                                                                                                           \
  INLINE v##type ceil_##type(v##type x) { return -floor_##type(-x); }                                         \
  INLINE v##type trunc_##type(v##type x) { return signed_##type(floor_##type(abs_##type(x)), x); }
ROUNDING(f32, i32, INT32_MIN, 0x1p23f)
ROUNDING(f64, i64, INT64_MIN, 0x1p52)

INLINE vf32 sqrt_f32(vf32 x) {
#if defined(AVX512) || defined(AVX2)
  __asm__("vsqrtps %0, %0" : "+v"(x));
#elif defined(__aarch64__) && LANES == 4
  __asm__("fsqrt %0.4s, %0.4s" : "+w"(x));
#else
  EACH_LANE(LANES) x[lane] = __builtin_sqrtf(x[lane]);
#endif
  return x;
}

INLINE vf32 rsqrt_f32(vf32 x) { return 1.0f / sqrt_f32(x); }

// Horner's rule, from the highest coefficient down.
#define STEP(p, x, c) fma_f32(p, x, S(c))
#define DEGREE_4(x, a, b, c, d, e) STEP(STEP(STEP(STEP(S(a), x, b), x, c), x, d), x, e)

// x = n ln 2 + r, with n whole and |r| <= ln 2 / 2. `shifted` is n + ROUNDER.
typedef struct { vf32 shifted, n, r; } reduced;
INLINE reduced reduce_by_ln2(vf32 x) {
  const vf32 shifted = fma_f32(x, S(0x1.715476p0f), S(ROUNDER)), n = shifted - ROUNDER;
  return (reduced){shifted, n, fma_f32(n, S(0x1.05c61p-29f), fma_f32(n, S(-0x1.62e43p-1f), x))};
}

// 2^n, for n in [-126, 127], which may have ROUNDER's bits above it.
INLINE vf32 power_of_two(vi32 n) { return (vf32)(((vu32)n << 23) + 0x3f800000); }

// (e^r - 1 - r) / r^2, for |r| <= ln 2 / 2.
INLINE vf32 exp_curve(vf32 r) {
  return DEGREE_4(r, 0.00138825178f, 0.00836653821f, 0.0416672006f, 0.166665435f, 0.49999997f);
}

INLINE vf32 exp_f32(vf32 x) {
  // A product that underflows takes a hundred cycles, and masks make that common: such lanes compute e^0 instead.
  const vi32 vanishes = x < -103.98f;
  const reduced t = reduce_by_ln2(where_f32(vanishes, S(0), lower_f32(x, S(89))));
  const vf32 p = STEP(STEP(exp_curve(t.r), t.r, 1), t.r, 1);
#if defined(AVX512)
  return where_f32(vanishes, S(0), __builtin_ia32_scalefps512_mask(p, t.n, p, -1, 4));
#else
  const vi32 n = (vi32)t.shifted - (vi32)S(ROUNDER), half = n >> 1;
  return where_f32(vanishes, S(0), p * power_of_two(half) * power_of_two(n - half));
#endif
}

// e^x - 1 for x in [-87, 88]. It may lose the sign of zero.
INLINE vf32 bounded_expm1(vf32 x) {
  const reduced t = reduce_by_ln2(x);
  const vf32 scale = power_of_two((vi32)t.shifted);
  return fma_f32(fma_f32(exp_curve(t.r), t.r * t.r, t.r), scale, scale - 1.0f);
}

INLINE vf32 expm1_f32(vf32 x) {
  const vf32 near = signed_f32(bounded_expm1(lower_f32(raise_f32(x, S(-20)), S(20))), x);
  return any_lane(x > 20.0f) ? where_f32(x > 20.0f, exp_f32(x), near) : near;
}

// With m = e^(2|x|) - 1, tanh |x| = m / (m + 2), which never passes 1 and reaches it exactly.
INLINE vf32 tanh_f32(vf32 x) {
  const vf32 size = lower_f32(abs_f32(x), S(10)), m = bounded_expm1(size + size);
  return signed_f32(m / (m + 2.0f), x);
}

// x = 2^n (1 + f), with 1 + f in [sqrt 1/2, sqrt 2).
INLINE vf32 log_f32(vf32 x) {
  const vi32 subnormal = x < 0x1p-126f, root_half = splat_i32(0x3f3504f3);
  const vi32 bits = (vi32)where_f32(subnormal, x * 0x1p23f, x) - root_half;
  const vf32 n = CONVERT((bits >> 23) - (subnormal & 23), vf32), f = (vf32)((bits & 0x7fffff) + root_half) - 1.0f;
  const vf32 high = DEGREE_4(f, -0.0762247965f, 0.129050463f, -0.132430002f, 0.141817212f, -0.166090682f);
  const vf32 curve = STEP(STEP(STEP(STEP(high, f, 0.200019792f), f, -0.250015825f), f, 0.333333254f), f, -0.499999881f);
  const vf32 y = fma_f32(n, S(0x1.62e43p-1f), fma_f32(n, S(-0x1.05c61p-29f), fma_f32(curve, f * f, f)));
  const vf32 special = where_f32(x == 0.0f, S(-INF), where_f32(x < 0.0f, S(QUIET_NAN), x));
  return where_f32((x > 0.0f) & (x < (f32)INF), y, special);
}

// The second term puts back what rounding 1 + x lost.
INLINE vf32 log1p_f32(vf32 x) {
  const vf32 u = x + 1.0f, lost = where_f32((u > 0.0f) & (u < 0x1p25f), (x - (u - 1.0f)) / u, S(0));
  return where_f32(u == 1.0f, x, log_f32(u) + lost);
}

// A ratio of polynomials in x^2, up to where erf rounds to 1.
INLINE vf32 erf_f32(vf32 x) {
  const vf32 size = lower_f32(abs_f32(x), S(4)), z = size * size;
  const vf32 p = DEGREE_4(z, 2.05014268e-06f, 0.00028488078f, 0.00376544501f, 0.052748189f, 0.190402184f);
  const vf32 q = DEGREE_4(z, 3.80921944e-05f, 0.00116249766f, 0.0149688671f, 0.114107371f, 0.502072284f);
  const vf32 ratio = lower_f32(size * STEP(p, z, 1.12837915f) / STEP(q, z, 1), S(1));
  return signed_f32(ratio, x);
}

// sin(x - turns * pi), where that angle is within 1.6 of zero, negated in the lanes where `odd` is odd.
INLINE vf32 reduced_sine(vf32 x, vf32 turns, vi32 odd) {
  const vf32 rough = fma_f32(turns, S(-0x1.921fb6p1f), x);
  const vf32 r = fma_f32(turns, S(0x1.ee59dap-49f), fma_f32(turns, S(0x1.777a5cp-24f), rough)), z = r * r;
  const vf32 curve = DEGREE_4(z, -2.3845379e-08f, 2.7522924e-06f, -0.000198408205f, 0.00833333097f, -0.166666672f);
  return (vf32)((vu32)lower_f32(raise_f32(fma_f32(curve * z, r, r), S(-1)), S(1)) ^ ((vu32)odd << 31));
}

// Past this size three floats hold too few digits of pi, and the C library takes over.
#define HUGE_ANGLE 65536.0f
#define FOR_HUGE_ANGLES(function)                  \
  if (!LIKELY(!any_lane(abs_f32(x) > HUGE_ANGLE))) \
    EACH_LANE(LANES) if (__builtin_fabsf(x[lane]) > HUGE_ANGLE) y[lane] = function(x[lane]);

INLINE vf32 sin_f32(vf32 x) {
  const vf32 shifted = fma_f32(x, S(0x1.45f306p-2f), S(ROUNDER));
  vf32 y = where_f32(x == 0.0f, x, reduced_sine(x, shifted - ROUNDER, (vi32)shifted));
  FOR_HUGE_ANGLES(__builtin_sinf)
  return y;
}

INLINE vf32 cos_f32(vf32 x) {
  const vf32 shifted = fma_f32(x, S(0x1.45f306p-2f), S(0.5f)) + ROUNDER;
  vf32 y = where_f32(abs_f32(x) < 0x1p-12f, S(1), reduced_sine(x, shifted - ROUNDER - 0.5f, (vi32)shifted));
  FOR_HUGE_ANGLES(__builtin_cosf)
  return y;
}

// float64 has vector forms of its commonest functions.

#define D splat_f64
#if defined(WIDE) && defined(__AVX2__) && defined(__FMA__)
#define X86_DOUBLES
#endif

INLINE vf64 sqrt_f64(vf64 x) {
#ifdef X86_DOUBLES
  __asm__("vsqrtpd %0, %0" : "+v"(x));
#else
  EACH_LANE(LANES) x[lane] = __builtin_sqrt(x[lane]);
#endif
  return x;
}

INLINE vf64 rsqrt_f64(vf64 x) { return 1.0 / sqrt_f64(x); }

// p * r + c. The error bounds hold with one rounding or with two.
INLINE vf64 step_f64(vf64 p, vf64 r, f64 c) {
#ifdef X86_DOUBLES
  __asm__("vfmadd213pd %2, %1, %0" : "+v"(p) : "v"(r), "v"(D(c)));
  return p;
#else
  return p * r + c;
#endif
}

// The polynomial in x whose coefficients, from the highest down, are 1 / a to 1 / f.
INLINE vf64 series(vf64 x, f64 a, f64 b, f64 c, f64 d, f64 e, f64 f) {
  const vf64 high = step_f64(step_f64(D(1 / a), x, 1 / b), x, 1 / c);
  return step_f64(step_f64(step_f64(high, x, 1 / d), x, 1 / e), x, 1 / f);
}

// x = n ln 2 + r, as above. Gives e^r - 1 by Taylor's series. The first part of ln 2 is short, so its product is exact.
INLINE vf64 reduced_expm1(vf64 x, vi64 *n) {
  const vf64 shifted = step_f64(x, D(0x1.71547652b82fep0), 0x1.8p52), whole = shifted - 0x1.8p52;
  const vf64 r = x - whole * 0x1.62e42feep-1 - whole * 0x1.a39ef35793c76p-33, square = r * r;
  const vf64 even = series(square, 479001600, 3628800, 40320, 720, 24, 2);
  const vf64 odd = series(square, 6227020800, 39916800, 362880, 5040, 120, 6);
  *n = (vi64)shifted - (vi64)D(0x1.8p52);
  return r + (even + r * odd) * square;
}

INLINE vf64 power_of_two_f64(vi64 n) { return (vf64)((n + 1023) * (1ll << 52)); }

INLINE vf64 exp_f64(vf64 x) {
  const vi64 lives = ~(vi64)(x < -746.0);
  vi64 n;
  const vf64 p = reduced_expm1((vf64)((vi64)lower_f64(x, D(710)) & lives), &n) + 1.0;
  return (vf64)((vi64)(p * power_of_two_f64(n >> 1) * power_of_two_f64(n - (n >> 1))) & lives);
}

INLINE vf64 tanh_f64(vf64 x) {
  vi64 n;
  const vf64 p = reduced_expm1(lower_f64(abs_f64(x), D(20)) * 2.0, &n), scale = power_of_two_f64(n);
  const vf64 m = p * scale + (scale - 1.0);
  return signed_f64(m / (m + 2.0), x);
}

#undef S
#undef D
