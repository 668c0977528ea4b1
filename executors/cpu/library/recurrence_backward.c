// The gradients of recurrence.c's sums and first states. Those of the weights are then plain matrix products.
#include "recurrence.h"

typedef struct {
  recurrence shared;
  const float *by_hidden, *by_memory;  // both are optional
  float *by_given, *by_recalled;       // one tensor, except in a GRU
  float *by_first_hidden, *by_first_memory;  // meanwhile, they carry gradients from one turn to the next
} arguments;

static void pack(const recurrence *m, float *to, i64 unit, i64 columns) {
  const matrix from = {m->weight + unit * m->unit_stride, m->sum_stride, m->unit_stride};
  m->panels->pack(to, PANEL, from, m->sums * m->units, columns);
}

// A turn completes the gradient of the states at one time, and takes it through the cell that made them, if one did.
static void step(const recurrence *m, const float *packed, i64 turn, range sequences, i64 unit, i64 columns) {
  const arguments *call = (const arguments *)m;
  const i64 time = m->reverse ? turn : m->steps - 1 - turn, later = m->reverse ? time - 1 : time + 1;
  const i64 units = m->units, width = m->sums * units, old = old_states(m, time), new = new_states(m, time);
  float through_weight[BAND * PANEL] __attribute__((aligned(64)));
  if (turn)
    m->panels->multiply(&(product){.rows = sequences.end - sequences.begin,
                                   .columns = round_up(columns, LANES),
                                   .depth = width,
                                   .a = call->by_recalled + (later * m->batch + sequences.begin) * width,
                                   .a_stride = width,
                                   .a_step = 1,
                                   .b = packed,
                                   .c = through_weight,
                                   .c_stride = PANEL});

  for (i64 row = sequences.begin; row < sequences.end; row++)
    for (i64 j = 0; j < columns; j += LANES) {
      const i64 count = columns - j, at = row * units + unit + j, line = time * m->batch + row;
      vec by_hidden = load_if(call->by_hidden, new + at, count), by_memory = load_if(call->by_memory, new + at, count);
      if (turn) {
        by_hidden += load(through_weight + (row - sequences.begin) * PANEL + j);
        by_hidden += load_some(call->by_first_hidden + at, count);
        by_memory += load_if(call->by_first_memory, at, count);
      }
      if (turn < m->steps) {
        vec g[4], by_sums[4];
        for (int k = 0; k < 4 && m->gates; k++) {
          const float *gate = m->gates + (4 * line + k) * units + unit + j;
          __builtin_prefetch(gate + PANEL, 0, 2);
          g[k] = load_some(gate, count);
        }
        if (m->cell == GRU) {
          by_sums[2] = by_hidden * (1 - g[1]) * (1 - g[2] * g[2]);
          by_sums[0] = by_sums[2] * g[3] * g[0] * (1 - g[0]);
          by_sums[1] = by_hidden * (load_some(m->hidden + old + at, count) - g[2]) * g[1] * (1 - g[1]);
          UNROLLED for (int k = 0; k < 3; k++) store_some(call->by_recalled + line * width + k * units + unit + j,
                                                          k < 2 ? by_sums[k] : by_sums[k] * g[0], count);
        } else if (m->cell == LSTM) {
          const vec shown = tanh_f32(load_some(m->memory + new + at, count));
          by_memory += by_hidden * g[3] * (1 - shown * shown);
          by_sums[0] = by_memory * g[2] * g[0] * (1 - g[0]);
          by_sums[1] = by_memory * load_some(m->memory + old + at, count) * g[1] * (1 - g[1]);
          by_sums[2] = by_memory * g[0] * (1 - g[2] * g[2]);
          by_sums[3] = by_hidden * shown * g[3] * (1 - g[3]);
          by_memory *= g[1];
        } else {
          const vec out = load_some(m->hidden + new + at, count);
          by_sums[0] = m->cell == RNN_TANH ? by_hidden * (1 - out * out) : where_f32(out <= 0, (vec){0}, by_hidden);
        }
        for (i64 k = 0; k < m->sums; k++)
          store_some(call->by_given + line * width + k * units + unit + j, by_sums[k], count);
        by_hidden = m->cell == GRU ? by_hidden * g[1] : (vec){0};
      }
      store_some(call->by_first_hidden + at, by_hidden, count);
      if (m->memory) store_some(call->by_first_memory + at, by_memory, count);
    }
}

int kernel(const arguments *call) { return take_turns(&call->shared, call->shared.steps + 1, pack, step); }
