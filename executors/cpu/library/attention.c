// Scaled dot-product attention with a running softmax, a panel of queries against a block of keys at a time.
#include "attention.h"

#define QUERIES 128  // the most that a thread works on at once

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

// A panel of queries, with its sums over the keys so far.
typedef struct {
  queries q;
  float *mixed;  // value_depth x PANEL
  vec peak[TILE_VECTORS], total[TILE_VECTORS];
} progress;

// The first panel to meet a block of keys fetches their values, and then the next keys.
static void advance(const attention *m, progress *p, const memories *kept, i64 key, float *scores, int is_first) {
  const i64 count = least(KEYS, p->q.visible - key);
  const matrix values = from_row(kept->value, key);
  masked_scores(m, &p->q, kept, key, count, scores, is_first ? values.first : 0);
  for (i64 j = 0; j < p->q.width; j += LANES) {
    const vec shrink = weigh(scores + j, count, &p->peak[j / LANES], &p->total[j / LANES]);
    // After the first blocks, a peak seldom rises.
    if (key && any_lane(shrink != 1.0f)) scale_lanes(p->mixed + j, m->value_depth, shrink);
  }
  panel_product(m, p->mixed, key > 0, transposed(values), scores, m->value_depth, count, p->q.width,
                is_first ? from_row(kept->key, key + count).first : 0);
}

static void conclude(const attention *m, const progress *p, float *buffer) {
  const queries q = p->q;
  for (i64 j = 0; j < q.width; j += LANES) {
    const vec sum = where_f32(p->total[j / LANES] == 0.0f, splat_f32(1), p->total[j / LANES]);
    scale_lanes(p->mixed + j, m->value_depth, 1.0f / sum);
    if (m->logsumexp.matrices.first) {
      const matrix to = member(m->heads, &m->logsumexp.matrices, q.head, q.first + j, 0);
      const vec logarithm = finite_or_zero(p->peak[j / LANES]) + log_f32(sum);
      EACH_LANE(least(LANES, q.count - j)) ((float *)to.first)[lane * to.row_stride] = logarithm[lane];
    }
  }
  store_panel(m, &m->out, buffer, q.head, q.first, q.count, m->value_depth, p->mixed);
}

// The queries from `first` to `end` take turns with each block of keys, while that is in the cache.
static void attend(const attention *m, i64 head, i64 first, i64 end, const memories *kept) {
  float *rest = kept->rest, *scores = take(&rest, KEYS, PANEL);
  progress all[QUERIES / PANEL], *last = all;
  for (; first < end; first += PANEL, last++) {
    const i64 count = least(PANEL, end - first);
    const matrix rows = of_head(m, &m->query, kept->buffer, head, first, count, m->depth);
    last->q = pack_queries(m, head, first, count, rows, take(&rest, m->depth, PANEL));
    last->mixed = take(&rest, m->value_depth, PANEL);
    for (int v = 0; v < TILE_VECTORS; v++) last->peak[v] = splat_f32(-INF), last->total[v] = (vec){0};
  }
  for (i64 key = 0; key < last[-1].q.visible; key += KEYS)
    for (progress *p = all; p < last; p++)
      if (key < p->q.visible) advance(m, p, kept, key, scores, p == all);
  for (progress *p = all; p < last; p++) conclude(m, p, kept->buffer);
}

int kernel(const attention *m) {
  const i64 heads = m->batch * m->heads, panels = ceil_div(m->queries, PANEL);
  const i64 together = most(1, least(heads * panels / (8 * m->threads), QUERIES / PANEL)) * PANEL;
  const i64 parts = ceil_div(m->queries, together);
  const i64 chunk = heads >= 4 * m->threads ? most(parts, 1) : 1;  // whole heads, if there are enough
  memories kept = {.group = -1};
#pragma omp parallel for schedule(dynamic, chunk) firstprivate(kept) \
    num_threads(m->threads) if (heads * panels * m->keys * m->depth > 4096)
  for (i64 task = 0; task < heads * parts; task++) {
    const i64 first = (parts - 1 - task % parts) * together;  // under a causal mask, the longest come first
    recall(m, task / parts, &kept);
    attend(m, task / parts, first, least(first + together, m->queries), &kept);
  }
  return 0;
}
