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
  i64 groups, group_stride;
  window down, across;
  i64 is_transposed;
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

// The filters of one panel. Panels are numbered through all the groups.
typedef struct {
  const float *first;
  i64 count, column, channel;  // the first channel that they make, and the first that they read
} bank;

INLINE i64 panels_in_group(const convolution *m) { return ceil_div(m->weight.count, PANEL); }

static bank bank_of(const convolution *m, i64 panel) {
  const images *w = &m->weight;
  const i64 group = panel / panels_in_group(m), filter = panel % panels_in_group(m) * PANEL;
  return (bank){w->first + group * m->group_stride + filter * w->image_stride, least(PANEL, w->count - filter),
                group * w->count + filter, m->depthwise ? filter : group * w->channels};
}
