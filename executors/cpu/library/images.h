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

INLINE float *pixel(const images *x, i64 image, i64 row, i64 column) {
  return x->first + image * x->image_stride + row * x->row_stride + column * x->pixel_stride;
}
