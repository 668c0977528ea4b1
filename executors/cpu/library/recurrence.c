// One direction of one recurrent layer. Each step multiplies the hidden states by the weight, and applies the cell.
#include "recurrence.h"

typedef struct {
  recurrence shared;
  const float *given, *bias, *first_hidden, *first_memory;
} arguments;

INLINE vec sigmoid(vec x) { return 1.0f / (1.0f + exp_f32(-x)); }

static void pack(const recurrence *m, float *to, i64 unit, i64 columns) {
  for (i64 sum = 0; sum < m->sums; sum++) {
    const float *from = m->weight + (sum * m->units + unit) * m->sum_stride;
    m->panels->pack(to + sum * m->units * PANEL, PANEL, (matrix){from, m->unit_stride, m->sum_stride}, m->units,
                    columns);
  }
}

static void step(const recurrence *m, const float *packed, i64 turn, range sequences, i64 unit, i64 columns) {
  const arguments *call = (const arguments *)m;
  const i64 time = m->reverse ? m->steps - 1 - turn : turn, units = m->units;
  const i64 old = old_states(m, time), new = new_states(m, time);
  float recalled[4][BAND * PANEL] __attribute__((aligned(64)));
  for (i64 sum = 0; sum < m->sums; sum++)
    m->panels->multiply(&(product){.rows = sequences.end - sequences.begin,
                                   .columns = round_up(columns, LANES),
                                   .depth = units,
                                   .a = m->hidden + old + sequences.begin * units,
                                   .a_stride = units,
                                   .a_step = 1,
                                   .b = packed + sum * units * PANEL,
                                   .c = recalled[sum],
                                   .c_stride = PANEL});

  for (i64 row = sequences.begin; row < sequences.end; row++)
    for (i64 j = 0; j < columns; j += LANES) {
      const i64 count = columns - j, at = row * units + unit + j, line = time * m->batch + row;
      vec x[4], h[4], gates[4], hidden;
      for (i64 sum = 0, column = unit + j; sum < m->sums; sum++, column += units) {
        const float *given = call->given + line * m->sums * units + column;
        __builtin_prefetch(given + PANEL, 0, 2);
        x[sum] = load_some(given, count);
        h[sum] = load(recalled[sum] + (row - sequences.begin) * PANEL + j) + load_if(call->bias, column, count);
      }
      if (m->cell == GRU) {
        gates[0] = sigmoid(x[0] + h[0]), gates[1] = sigmoid(x[1] + h[1]);
        gates[2] = tanh_f32(x[2] + gates[0] * h[2]), gates[3] = h[2];
        hidden = gates[2] + gates[1] * (load_some(m->hidden + old + at, count) - gates[2]);
      } else if (m->cell == LSTM) {
        UNROLLED for (int k = 0; k < 4; k++) gates[k] = k == 2 ? tanh_f32(x[k] + h[k]) : sigmoid(x[k] + h[k]);
        const vec memory = gates[1] * load_some(m->memory + old + at, count) + gates[0] * gates[2];
        store_some(m->memory + new + at, memory, count);
        hidden = gates[3] * tanh_f32(memory);
      } else {
        hidden = m->cell == RNN_TANH ? tanh_f32(x[0] + h[0]) : raise_f32(x[0] + h[0], (vec){0});
      }
      store_some(m->hidden + new + at, hidden, count);
      for (int k = 0; k < 4 && m->gates; k++) store_some(m->gates + (4 * line + k) * units + unit + j, gates[k], count);
    }
}

int kernel(const arguments *call) {
  const recurrence *m = &call->shared;
  const i64 start = old_states(m, m->reverse ? m->steps - 1 : 0), bytes = 4 * m->batch * m->units;
  __builtin_memcpy(m->hidden + start, call->first_hidden, bytes);
  if (m->memory) __builtin_memcpy(m->memory + start, call->first_memory, bytes);
  return take_turns(m, m->steps, pack, step);
}
