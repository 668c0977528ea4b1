// The arguments of the convolution kernels. A one-dimensional convolution has images of one row.
#pragma once
#include "images.h"
#include "kept.h"
#include "panels.h"

typedef struct convolution {
  i64 threads;
  const panel_routines *panels;
  block_function finish;
  images x, out;  // channels-last. Only `finish` knows where `out` lies
  images weight;  // one group's: an image for each filter, whose taps are evenly spaced
  i64 groups, group_stride, is_transposed;
  window down, across;
  float *scratch;
  i64 scratch_floats;  // of each thread

  // For convolution.c. Both are optional.
  void (*depthwise)(const product *);
  float *kept_panels;

  // For winograd.c.
  int (*direct)(const struct convolution *);
  i64 shares_filters;
  float *shared, *kept_transforms;
} convolution;
