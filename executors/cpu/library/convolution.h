// What the convolution kernels share: their arguments, and the epilogue that they apply to each sum.
#pragma once
#include "functions.h"
#include "images.h"
#include "panels.h"

typedef struct convolution {
  i64 threads;
  const panel_routines *panels;
  int (*direct)(const struct convolution *);
  i64 shares_filters;  // this and `direct` are for winograd.c
  float *shared, *scratch;
  i64 scratch_floats;     // of each thread
  images x, weight, out;  // `out` is dense and channels-last; `weight` is dense, and channels-first or -last
  window down, across;

  // out = clamp(normalize(sum + bias) + residual, low, high). Each tensor is optional; `residual` is laid out as `out`.
  const float *bias, *mean, *variance, *gain, *shift, *residual;
  double epsilon, low, high;
} convolution;

// The epilogue of one vector of channels. The bias and the normalization become sum * factor + offset.
typedef struct {
  vec factor, offset;
  float low, high, *out;
  const float *residual;
} epilogue;

static inline epilogue epilogue_of(const convolution *m, i64 channel) {
  const i64 count = m->out.channels - channel;
  epilogue e = {splat_f32(1), m->bias ? load_some(m->bias + channel, count) : (vec){0}, m->low, m->high, m->out.first,
                m->residual};
  if (m->mean) {
    e.factor = rsqrt_f32(load_some(m->variance + channel, count) + (float)m->epsilon);
    if (m->gain) e.factor *= load_some(m->gain + channel, count);
    e.offset = (e.offset - load_some(m->mean + channel, count)) * e.factor;
    if (m->shift) e.offset += load_some(m->shift + channel, count);
  }
  return e;
}

// Stores `count` finished channels at the offset `at` of the output.
INLINE void finish(const epilogue *e, vec sum, i64 at, i64 count) {
  vec y = sum * e->factor + e->offset;
  if (e->residual) y += load_some(e->residual + at, count);
  store_some(e->out + at, lower_f32(raise_f32(y, splat_f32(e->low)), splat_f32(e->high)), count);
}
