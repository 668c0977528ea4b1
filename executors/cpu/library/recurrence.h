// What a recurrent layer's loop over time shares with its backward. ir/ops/recurrent.py defines both ops and their
// cells.
//
// Each thread keeps the same units at every step, so its packed weights stay in its cache.
#pragma once
#include "functions.h"
#include "kept.h"
#include "panels.h"

#define BAND 48  // sequences whose sums are finished while they are still in the L1 cache

enum { RNN_TANH = 0, RNN_RELU = 1, GRU = 2, LSTM = 3 };

typedef struct {
  i64 threads;
  const panel_routines *panels;
  float *scratch, *kept;  // the packed weight lies in the second, if that is given
  i64 cell, reverse, steps, batch, units, sums;  // `sums` is for each unit
  const float *weight;
  i64 sum_stride, unit_stride;
  float *hidden, *memory, *gates;  // the last two are optional
} recurrence;

// Where a step's old states lie, and its new ones.
INLINE i64 old_states(const recurrence *m, i64 step) { return (step + m->reverse) * m->batch * m->units; }
INLINE i64 new_states(const recurrence *m, i64 step) { return (step + !m->reverse) * m->batch * m->units; }

INLINE vec load_if(const float *p, i64 at, i64 count) { return p ? load_some(p + at, count) : (vec){0}; }

// Both are for the units from `unit` on that fill a panel.
typedef void packing(const recurrence *m, float *to, i64 unit, i64 columns);
typedef void stepping(const recurrence *m, const float *packed, i64 turn, range sequences, i64 unit, i64 columns);

INLINE int take_turns(const recurrence *m, i64 turns, packing pack, stepping step) {
  const i64 panels = ceil_div(m->units, PANEL), panel_floats = m->sums * m->units * PANEL;
  const int is_packed = held_in(m->kept) == PACKED;
  float *packed = m->kept ? m->kept + HEADER : m->scratch;
#pragma omp parallel num_threads(m->threads) if (most(m->batch, 4) * panels * panel_floats > 131072)
  {
    const i64 parts = row_parts(m->batch, panels, omp_get_num_threads(), 0, 1), part = ceil_div(m->batch, parts);
    const range own = my_share(panels), mine = my_share(parts * panels);
    for (i64 panel = own.begin; panel < own.end && !is_packed; panel++)
      pack(m, packed + panel * panel_floats, panel * PANEL, least(PANEL, m->units - panel * PANEL));
    for (i64 turn = 0; turn < turns; turn++) {
#pragma omp barrier
      for (i64 task = mine.begin; task < mine.end; task++) {
        const i64 unit = task / parts * PANEL, begin = task % parts * part, end = least(begin + part, m->batch);
        for (i64 first = begin; first < end; first += BAND)
          step(m, packed + task / parts * panel_floats, turn, (range){first, least(first + BAND, end)}, unit,
               least(PANEL, m->units - unit));
      }
    }
  }
  if (m->kept) mark(m->kept, PACKED);
  return 0;
}
