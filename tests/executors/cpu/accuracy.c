// Measures the vector functions against the C library in higher precision: `accuracy STEP` tries every STEP-th float.
// Prints each function's largest error in units of the last place; "inf" if a NaN, an infinity or a zero's sign is wrong.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels.h"

static const f32 EDGES[16] = {0.0f, -0.0f, 1, -1, INFINITY, -INFINITY, NAN, 0x1p-149f, 0.5f, -2.5f, 88.72f, 88.73f, -103.9f, -104};

static double error(long double got, long double want, long double rounded, int digits, int least_exponent) {
  if (isnan(want) || isnan(got)) return isnan(want) && isnan(got) ? 0 : INFINITY;
  if (isinf(rounded) || isinf(got)) return got == rounded ? 0 : INFINITY;
  if (want == 0) return got == 0 && !signbit(got) == !signbit(want) ? 0 : INFINITY;
  const int exponent = ilogb(want);
  return fabsl(got - want) / ldexpl(1, (exponent < least_exponent ? least_exponent : exponent) - digits + 1);
}

// The edge values, and then bit patterns `step` apart.
static vf32 sample(i64 first, i64 step) {
  vu32 bits;
  EACH_LANE(LANES) bits[lane] = first + lane * step;
  return first < 0 ? load_f32(EDGES + 16 + first / step, 1, LANES) : (vf32)bits;
}

#define MEASURE(name, type, input, reference, digits, least_exponent)                           \
  {                                                                                             \
    double worst = 0;                                                                           \
    for (i64 first = -16 * step; first < 1ll << 32; first += LANES * step) {                    \
      const vf32 s = sample(first, step);                                                       \
      const v##type x = input, y = name##_##type(x);                                            \
      EACH_LANE(LANES) {                                                                        \
        const long double want = reference(x[lane]);                                            \
        worst = fmax(worst, error(y[lane], want, (type)want, digits, least_exponent));          \
      }                                                                                         \
    }                                                                                           \
    printf(#name "_" #type " %.2f\n", worst);                                                   \
  }
#define FLOAT(name, reference) MEASURE(name, f32, s, reference, 24, -126)
#define DOUBLE(name, reference) MEASURE(name, f64, CONVERT(s, vf64) * 1.2345678901234567, reference, 53, -1022)

static double inverse_root(double x) { return 1 / sqrt(x); }

#ifdef __FLT16_MAX__
static double half(float x) { return (_Float16)x; }
#define fit_f16_f32 fit_f16
#endif

int main(int count, char **words) {
  const i64 step = atol(words[1]);
  FLOAT(exp, exp) FLOAT(expm1, expm1) FLOAT(log, log) FLOAT(log1p, log1p) FLOAT(tanh, tanh) FLOAT(erf, erf)
  FLOAT(sin, sin) FLOAT(cos, cos) FLOAT(sqrt, sqrt) FLOAT(rsqrt, inverse_root)
  FLOAT(floor, floor) FLOAT(ceil, ceil) FLOAT(trunc, trunc) FLOAT(round, rint)
  DOUBLE(exp, expl) DOUBLE(tanh, tanhl)
#ifdef __FLT16_MAX__
  FLOAT(fit_f16, half)
#endif
}
