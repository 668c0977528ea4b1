// The gradients of attention. The probabilities are computed again, a block at a time, from the saved logsumexp.
#include "attention.h"

#define QUERIES 64  // whose terms are added to a key's gradient at once

typedef struct {
  attention forward;
  operand grad_out, grad_query, grad_key, grad_value;
} arguments;

// A panel of queries, with what its gradients need.
typedef struct {
  queries q;
  float *grad_out, *grad_query;  // features x PANEL
  float level[PANEL];            // the logsumexp
  float mean[PANEL];             // the sum of out * grad_out, which softmax's gradient subtracts
} progress;

// The gradient of the keys or of the values, as it is summed:
// sums[key][feature] += factors[key][query] rows[query][feature]
typedef struct {
  i64 features;
  float *sums;     // in rows of whole vectors
  float *factors;  // a block of KEYS x PANEL for each panel of queries
  float *rows;     // in panels of features, which are QUERIES rows apart
} gradient;

static gradient gradient_of(const attention *m, i64 features, float **rest) {
  float *sums = take(rest, m->keys, features);
  __builtin_memset(sums, 0, 4 * m->keys * round_up(features, LANES));
  return (gradient){features, sums, take(rest, KEYS, QUERIES), take(rest, QUERIES, round_up(features, PANEL))};
}

static void pack_rows(const attention *m, const gradient *g, i64 panel, matrix from, i64 count) {
  for (i64 d = 0; d < g->features; d += PANEL, from.first += PANEL * from.column_stride)
    m->panels->pack(g->rows + d * QUERIES + panel * PANEL * PANEL, PANEL, from, count, least(PANEL, g->features - d));
}

// Adds the terms of `panels`, each of `count` queries, to some `keys` of the block that starts at `key`.
static void gather(const attention *m, const gradient *g, i64 key, range keys, range panels, i64 count) {
  const i64 stride = round_up(g->features, LANES);
  i64 offsets[QUERIES / PANEL];
  for (i64 i = 0; i < panels.end; i++) offsets[i] = i * KEYS * PANEL;
  for (i64 d = 0; d < stride; d += PANEL) {
    float *c = g->sums + (key + keys.begin) * stride + d;
    m->panels->multiply(&(product){.rows = keys.end - keys.begin,
                                   .columns = least(PANEL, stride - d),
                                   .depth = count,
                                   .a = g->factors + keys.begin * PANEL,
                                   .a_stride = PANEL,
                                   .a_step = 1,
                                   .b = g->rows + d * QUERIES + panels.begin * PANEL * PANEL,
                                   .c = c,
                                   .c_stride = stride,
                                   .addend = c,
                                   .addend_stride = stride,
                                   .stretch_offsets = offsets + panels.begin,
                                   .stretches = panels.end - panels.begin});
  }
}

static void store_gradient(const attention *m, const operand *x, i64 head, const gradient *g) {
  const i64 start = offset_in(m->heads / m->group, &x->matrices, head / m->group, 0, 0);
  run_block(&x->convert, g->sums, round_up(g->features, LANES), start, x->matrices.row_stride, m->keys, g->features);
}

// What a thread keeps while it works on the heads that share their keys.
typedef struct {
  memories kept;
  gradient key, value;
} group;

static void begin(const arguments *call, const group *g, progress *p, i64 head, i64 first, i64 count, i64 panel,
                  float **rest) {
  const attention *m = &call->forward;
  float *buffer = g->kept.buffer;
  const matrix rows = of_head(m, &m->query, buffer, head, first, count, m->depth);
  p->q = pack_queries(m, head, first, count, rows, take(rest, m->depth, PANEL));
  pack_rows(m, &g->key, panel, rows, count);

  const matrix grad = of_head(m, &call->grad_out, buffer, head, first, count, m->value_depth);
  p->grad_out = take(rest, m->value_depth, PANEL), p->grad_query = take(rest, most(m->depth, m->value_depth), PANEL);
  m->panels->pack(p->grad_out, PANEL, transposed(grad), m->value_depth, count);
  pack_rows(m, &g->value, panel, grad, count);

  m->panels->pack(p->level, PANEL, transposed(of_head(m, &m->logsumexp, 0, head, first, count, 1)), 1, count);
  float *out = p->grad_query;  // which isn't needed yet
  const matrix results = of_head(m, &m->out, buffer, head, first, count, m->value_depth);
  m->panels->pack(out, PANEL, transposed(results), m->value_depth, count);
  for (i64 j = 0; j < p->q.width; j += LANES) {
    vec sum = {0};
    for (i64 d = 0; d < m->value_depth; d++) sum += load(out + d * PANEL + j) * load(p->grad_out + d * PANEL + j);
    store(p->mean + j, sum);
  }
}

// Gives the probabilities of `count` keys from `key` on and the gradients of their scores, and adds to the queries'.
static void advance(const attention *m, const progress *p, const memories *kept, i64 key, i64 count, float *weights,
                    float *grad_scores) {
  const float scale = m->scale;
  masked_scores(m, &p->q, kept, key, count, weights, 0);
  panel_product(m, grad_scores, 0, from_row(kept->value, key), p->grad_out, count, m->value_depth, p->q.width, 0);
  for (i64 j = 0; j < p->q.width; j += LANES) {
    const vec level = load(p->level + j), mean = load(p->mean + j);
    for (i64 at = j; at < count * PANEL; at += PANEL) {
      const vec weight = exp_of_negative(load(weights + at) - level);
      store(weights + at, weight);
      store(grad_scores + at, weight * (load(grad_scores + at) - mean) * scale);
    }
  }
  panel_product(m, p->grad_query, key > 0, transposed(from_row(kept->key, key)), grad_scores, m->depth, count,
                p->q.width, 0);
}

// For `panels` of `count` queries each, from `first` on.
static void differentiate(const arguments *call, const group *g, i64 head, i64 first, i64 panels, i64 count) {
  const attention *m = &call->forward;
  float *rest = g->kept.rest;
  progress all[QUERIES / PANEL];
  for (i64 i = 0; i < panels; i++) begin(call, g, all + i, head, first + i * PANEL, count, i, &rest);

  for (i64 key = 0; key < all[panels - 1].q.visible; key += KEYS) {
    // Under a causal mask, the keys that a panel is the first to see get terms from it and from those after it.
    for (i64 i = panels - 1; i >= 0 && key < all[i].q.visible; i--) {
      const i64 seen = i ? most(all[i - 1].q.visible - key, 0) : 0, at = i * KEYS * PANEL;
      const range keys = {least(seen, KEYS), least(all[i].q.visible - key, KEYS)};
      advance(m, all + i, &g->kept, key, keys.end, g->value.factors + at, g->key.factors + at);
      if (keys.begin == keys.end) continue;
      gather(m, &g->value, key, keys, (range){i, panels}, count);
      gather(m, &g->key, key, keys, (range){i, panels}, count);
    }
  }
  for (progress *p = all; p < all + panels; p++)
    store_panel(m, &call->grad_query, g->kept.buffer, head, p->q.first, count, m->depth, p->grad_query);
}

// One thread does all the heads that share a key, so their sums have a fixed order.
int kernel(const arguments *call) {
  const attention *m = &call->forward;
#pragma omp parallel for schedule(dynamic) num_threads(m->threads)
  for (i64 leader = 0; leader < m->batch * m->heads; leader += m->group) {
    group g = {.kept.group = -1};
    recall(m, leader, &g.kept);
    g.key = gradient_of(m, m->depth, &g.kept.rest), g.value = gradient_of(m, m->value_depth, &g.kept.rest);
    for (i64 head = leader; head < leader + m->group; head++)
      for (i64 first = 0, panels; first < m->queries; first += panels * PANEL) {
        panels = most(least(m->queries - first, QUERIES) / PANEL, 1);  // a last one that isn't full stands alone
        differentiate(call, &g, head, first, panels, least(PANEL, m->queries - first));
      }
    store_gradient(m, &call->grad_key, leader, &g.key), store_gradient(m, &call->grad_value, leader, &g.value);
  }
  return 0;
}
