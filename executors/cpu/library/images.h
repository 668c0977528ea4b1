// How kernels see a batch of images, and a window that slides over them.
#pragma once
#include "lanes.h"

typedef struct {
  float *first;
  i64 count, channels, height, width;
  i64 image_stride, channel_stride, row_stride, pixel_stride;
} images;

typedef struct {
  i64 size, stride, padding, dilation;
} window;

INLINE i64 offset(const images *x, i64 image, i64 row, i64 column) {
  return image * x->image_stride + row * x->row_stride + column * x->pixel_stride;
}
INLINE float *pixel(const images *x, i64 image, i64 row, i64 column) {
  return x->first + offset(x, image, row, column);
}

// Where the window of an output position starts in the input. In the padding, that is below 0.
INLINE i64 first_tap(window w, i64 position) { return position * w.stride - w.padding; }

// The taps of that window that fall inside an input of `extent`.
INLINE range taps_inside(window w, i64 position, i64 extent) {
  const i64 start = first_tap(w, position);
  range taps = {0, w.size};
  while (start + taps.begin * w.dilation < 0) taps.begin++;
  while (start + (taps.end - 1) * w.dilation >= extent) taps.end--;
  return taps;
}
