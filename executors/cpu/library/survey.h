// Whether the data of a convolution allows Winograd's method.
//
// That method multiplies each pixel of a window by every tap of the filter, and leaves the unwanted products to cancel.
// They cancel only to rounding, which shows where a pixel or a tap dwarfs the rest, and where the direct sum is exact.
#pragma once
#include "functions.h"
#include "images.h"

#define WIDEST_RANGE 12          // powers of two, by which the largest number may exceed the geometric mean
#define LARGEST_EXPONENT (127 + 48) // biased; a sum of products of such numbers can't overflow

// Of the numbers that aren't zero.
typedef struct {
  i64 count, exponents, largest_exponent, bits;
} survey;

// The channels must be whole vectors, and lie side by side.
static survey survey_of(const images *x, i64 threads) {
  i64 count = 0, exponents = 0, largest = 0, bits = 0;
#pragma omp parallel for num_threads(threads) reduction(+ : count, exponents) reduction(max : largest) reduction(| : bits)
  for (i64 line = 0; line < x->count * x->height; line++) {
    vi32 counts = {0}, sums = {0}, peaks = {0}, used = {0};
    for (i64 column = 0; column < x->width; column++) {
      const float *from = pixel(x, line / x->height, line % x->height, column);
      for (const float *end = from + x->channels; from < end; from += LANES) {
        const vi32 size = (vi32)abs_f32(load(from));
        counts -= size > 0, sums += size >> 23, used |= size;
        peaks = (vi32)raise_f32((vec)peaks, (vec)(size & 0x7f800000));
      }
    }
    EACH_LANE(LANES) {
      count += counts[lane], exponents += sums[lane];
      largest = most(largest, peaks[lane] >> 23), bits |= used[lane];
    }
  }
  return (survey){count, exponents, largest, bits};
}

INLINE int is_moderate(survey s) {
  return s.largest_exponent <= LARGEST_EXPONENT && (s.largest_exponent - WIDEST_RANGE) * s.count <= s.exponents;
}

// Masks, counts and other whole numbers leave their last bit unused.
INLINE int is_measured(survey s) { return is_moderate(s) && s.bits & 1; }
