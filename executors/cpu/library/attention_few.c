// Attention for a few queries, as in decoding: a query at a time, with its features in the lanes.
#include "attention.h"

static void attend(const attention *m, i64 head, i64 query, float *scores) {
  const float *q = of_head(m, &m->query, head, query).first;
  const matrix key = of_group(m, &m->key, head, 0), value = of_group(m, &m->value, head, 0);
  const i64 keys = m->is_causal ? least(m->keys, query + 1) : m->keys, row = mask_row(m, head, query);
  for (i64 k = 0; k < keys; k++) {
    vec sum = {0};
    for (i64 d = 0; d < m->depth; d += LANES)
      sum += load_some(q + d, m->depth - d) * load_some(key.first + k * key.row_stride + d, m->depth - d);
    scores[k] = fold_add_f32(sum) * (float)m->scale;
  }

  vec peak = splat_f32(-INF), total = {0};
  for (i64 k = 0; k < keys; k += LANES) {
    vec score = load_some(scores + k, keys - k);
    if (m->mask_kind != NO_MASK) score += mask_lanes(m, row, k, keys - k);
    score = where_f32(first_lanes(keys - k), score, splat_f32(-INF));
    store(scores + k, score);
    peak = raise_f32(peak, score);
  }
  const float highest = fold_maximum_f32(peak), level = highest == -INF ? 0 : highest;
  for (i64 k = 0; k < keys; k += LANES) {
    const vec weight = exp_of_negative(load(scores + k) - level);
    store(scores + k, weight);
    total += weight;
  }
  const float sum = fold_add_f32(total), factor = sum == 0 ? 0 : 1 / sum;  // all keys are masked

  float *out = (float *)of_head(m, &m->out, head, query).first;
  for (i64 d = 0; d < m->value_depth; d += 4 * LANES) {
    vec mixed[4] = {0};
    for (i64 k = 0; k < keys; k++)
      UNROLLED for (int v = 0; v < 4; v++) mixed[v] +=
          scores[k] * load_some(value.first + k * value.row_stride + d + v * LANES, m->value_depth - d - v * LANES);
    UNROLLED for (int v = 0; v < 4; v++)
        store_some(out + d + v * LANES, mixed[v] * factor, m->value_depth - d - v * LANES);
  }
}

int kernel(const attention *m) {
  const i64 tasks = m->batch * m->heads * m->queries;
#pragma omp parallel for num_threads(m->threads) if (tasks * m->keys * m->depth > 16384)
  for (i64 task = 0; task < tasks; task++)
    attend(m, task / m->queries, task % m->queries, m->scratch + omp_get_thread_num() * m->scratch_floats);
  return 0;
}
