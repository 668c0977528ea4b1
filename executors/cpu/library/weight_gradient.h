// What the two ways of summing the gradient of a convolution's weight share.
#pragma once
#include "images.h"
#include "panels.h"

// Some channels of some filters, summed over one of `slabs` shares of the pixels.
typedef struct {
  i64 slab, slabs;
  images x, grad;  // just those channels, and those filters
  float *sums;     // [panel of filters][tap][channel][filter], and then scratch memory
  float *out;      // where they will go
} task;

typedef struct gradient {
  i64 threads;
  const panel_routines *panels;
  images x, grad;  // channels-last
  images out;      // one group's part of a dense weight: an image for each filter, whose taps are evenly spaced
  i64 groups, group_stride;
  window down, across;
  i64 filters, channels, slabs;  // of a task
  float *partial, *scratch;
  i64 scratch_floats;  // of each thread

  // Both are optional. With the first there is one group, whose filters each read their own channel.
  void (*depthwise)(const product *);
  const struct method *winograd;
} gradient;

typedef struct method {
  int (*suits)(const gradient *);
  void (*sum)(const gradient *, const task *);
} method;

INLINE i64 rows_of(const gradient *m, const task *t) {
  return m->down.size * m->across.size * (m->depthwise ? 1 : t->x.channels);
}

// Each panel has room for whole tiles.
INLINE float *sums_of(const gradient *m, const task *t, i64 filter) {
  return t->sums + filter * (rows_of(m, t) + TILE_ROWS);
}

// Has each tile of a product fetch the memory that one filter will go to, from `filter` on.
INLINE void fetch_destination(product *p, const gradient *m, const task *t, i64 filter) {
  p->ahead = (const char *)(t->out + filter * m->out.image_stride), p->ahead_jump = 4 * m->out.image_stride;
  p->ahead_step = ceil_div(4 * rows_of(m, t), p->depth * most(1, p->stretches));
}
