// Scaled dot-product attention with a running softmax, a panel of queries against a block of keys at a time.
#include "attention.h"

// A query whose keys are all masked gets zeros, as in eager.
INLINE vec finite_or_zero(vec peak) { return where_f32(peak == (float)-INF, (vec){0}, peak); }

// Turns a vector's scores into weights, and gives the factor by which the earlier blocks' weights shrink.
static vec weigh(float *scores, i64 count, vec *peak, vec *total) {
  vec peaks[4] = {*peak, *peak, *peak, *peak}, sum = {0};
  i64 k = 0;
  for (; k + 4 <= count; k += 4)
    UNROLLED for (int i = 0; i < 4; i++) peaks[i] = raise_f32(peaks[i], load(scores + (k + i) * PANEL));
  for (; k < count; k++) peaks[0] = raise_f32(peaks[0], load(scores + k * PANEL));
  const vec highest = raise_f32(raise_f32(peaks[0], peaks[1]), raise_f32(peaks[2], peaks[3]));
  const vec level = finite_or_zero(highest), shrink = exp_of_negative(*peak - level);
#pragma GCC unroll 4
  for (k = 0; k < count; k++) {
    const vec weight = exp_of_negative(load(scores + k * PANEL) - level);
    store(scores + k * PANEL, weight);
    sum += weight;
  }
  *peak = highest, *total = *total * shrink + sum;
  return shrink;
}

static void scale_lanes(float *column, i64 rows, vec factor) {
  for (i64 d = 0; d < rows; d++) store(column + d * PANEL, load(column + d * PANEL) * factor);
}

static void attend(const attention *m, i64 head, i64 first, const memories *kept) {
  float *scores = kept->rest, *spare = scores + KEYS * PANEL, *mixed = spare + KEYS * PANEL;
  const queries q = pack_queries(m, head, first, mixed + m->value_depth * PANEL);
  vec peak[TILE_VECTORS], total[TILE_VECTORS];
  for (int v = 0; v < TILE_VECTORS; v++) peak[v] = splat_f32(-INF), total[v] = (vec){0};

  for (i64 key = 0, keys = visible_keys(m, q); key < keys; key += KEYS) {
    const i64 count = least(KEYS, keys - key);
    masked_scores(m, q, kept->key, key, count, scores, spare);
    for (i64 j = 0; j < q.width; j += LANES) {
      const vec shrink = weigh(scores + j, count, &peak[j / LANES], &total[j / LANES]);
      if (key) scale_lanes(mixed + j, m->value_depth, shrink);
    }
    panel_product(m, mixed, key > 0, transposed(from_row(kept->value, key)), scores, m->value_depth, count, q.width);
  }

  for (i64 j = 0; j < q.width; j += LANES) {
    const vec sum = where_f32(total[j / LANES] == 0.0f, splat_f32(1), total[j / LANES]);
    scale_lanes(mixed + j, m->value_depth, 1.0f / sum);
    if (m->logsumexp.first) {
      const matrix to = of_head(m, &m->logsumexp, head, first + j);
      const vec logarithm = finite_or_zero(peak[j / LANES]) + log_f32(sum);
      EACH_LANE(least(LANES, q.count - j)) ((float *)to.first)[lane * to.row_stride] = logarithm[lane];
    }
  }
  const matrix out = of_head(m, &m->out, head, first);
  m->panels->transpose((float *)out.first, out.row_stride, mixed, PANEL, q.count, m->value_depth);
}

int kernel(const attention *m) {
  const i64 panels = ceil_div(m->queries, PANEL), tasks = m->batch * m->heads * panels;
  const i64 chunk = m->batch * m->heads >= 4 * m->threads ? most(panels, 1) : 1;  // whole heads, if there are enough
  memories kept = {.group = -1};
#pragma omp parallel for schedule(dynamic, chunk) firstprivate(kept) \
    num_threads(m->threads) if (tasks * m->keys * m->depth > 4096)
  for (i64 task = 0; task < tasks; task++) {
    recall(m, task / panels, &kept);
    attend(m, task / panels, task % panels * PANEL, &kept);
  }
  return 0;
}
