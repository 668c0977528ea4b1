// The gradients of attention. The probabilities are computed again, a block at a time, from the saved logsumexp.
#include "attention.h"

typedef struct {
  attention forward;
  batch_of_matrices grad_out, grad_query, grad_key, grad_value;
} arguments;

// A panel of queries as the right side of a product: `count` rows, in panels of features that are PANEL rows apart.
static void pack_rows(const attention *m, float *to, matrix from, i64 count, i64 features) {
  for (i64 d = 0; d < features; d += PANEL) {
    const matrix part = {from.first + d * from.column_stride, from.row_stride, from.column_stride};
    m->panels->pack(to + d * PANEL, PANEL, part, count, least(PANEL, features - d));
  }
}

// to[key][feature] += weights[key][query] rows[query][feature]
static void gather(const attention *m, matrix to, const float *weights, const float *rows, i64 keys, i64 count,
                   i64 features) {
  for (i64 d = 0; d < features; d += PANEL) {
    float *c = (float *)to.first + d;
    m->panels->multiply(&(product){.rows = keys,
                                   .columns = least(PANEL, features - d),
                                   .depth = count,
                                   .a = weights,
                                   .a_stride = PANEL,
                                   .a_step = 1,
                                   .b = rows + d * PANEL,
                                   .c = c,
                                   .c_stride = to.row_stride,
                                   .addend = c,
                                   .addend_stride = to.row_stride});
  }
}

static void clear(matrix to, i64 rows, i64 features) {
  for (i64 k = 0; k < rows; k++)
    for (i64 d = 0; d < features; d += LANES)
      store_some((float *)to.first + k * to.row_stride + d, (vec){0}, features - d);
}

static void differentiate(const arguments *g, i64 head, i64 first, const memories *kept) {
  const attention *m = &g->forward;
  const i64 size = round_up(most(m->depth, m->value_depth), PANEL) * PANEL;
  float *weights = kept->rest, *grad_scores = weights + KEYS * PANEL, *grad_out = grad_scores + KEYS * PANEL;
  float *grad_query = grad_out + size, *query_rows = grad_query + size, *grad_out_rows = query_rows + size;
  const queries q = pack_queries(m, head, first, grad_out_rows + size);
  const matrix grad = of_head(m, &g->grad_out, head, first), saved = of_head(m, &m->logsumexp, head, first);
  m->panels->pack(grad_out, PANEL, transposed(grad), m->value_depth, q.count);
  pack_rows(m, grad_out_rows, grad, q.count, m->value_depth);

  // Each query's sum of out * grad_out, which softmax's gradient subtracts.
  float level[PANEL], mean[PANEL];
  m->panels->pack(level, PANEL, (matrix){saved.first, 0, saved.row_stride}, 1, q.count);
  m->panels->pack(query_rows, PANEL, transposed(of_head(m, &m->out, head, first)), m->value_depth, q.count);
  for (i64 j = 0; j < q.width; j += LANES) {
    vec sum = {0};
    for (i64 d = 0; d < m->value_depth; d++) sum += load(query_rows + d * PANEL + j) * load(grad_out + d * PANEL + j);
    store(mean + j, sum);
  }
  pack_rows(m, query_rows, of_head(m, &m->query, head, first), q.count, m->depth);

  for (i64 key = 0, keys = visible_keys(m, q); key < keys; key += KEYS) {
    const i64 count = least(KEYS, keys - key);
    masked_scores(m, q, kept->key, key, count, weights, grad_scores);
    panel_product(m, grad_scores, 0, from_row(kept->value, key), grad_out, count, m->value_depth, q.width);
    for (i64 at = 0; at < count * PANEL; at += PANEL)
      for (i64 j = 0; j < q.width; j += LANES) {
        const vec weight = exp_of_negative(load(weights + at + j) - load(level + j));
        store(weights + at + j, weight);
        store(grad_scores + at + j, weight * (load(grad_scores + at + j) - load(mean + j)) * (float)m->scale);
      }
    gather(m, of_group(m, &g->grad_value, head, key), weights, grad_out_rows, count, q.count, m->value_depth);
    gather(m, of_group(m, &g->grad_key, head, key), grad_scores, query_rows, count, q.count, m->depth);
    panel_product(m, grad_query, key > 0, transposed(from_row(kept->key, key)), grad_scores, m->depth, count, q.width);
  }
  const matrix to = of_head(m, &g->grad_query, head, first);
  m->panels->transpose((float *)to.first, to.row_stride, grad_query, PANEL, q.count, m->depth);
}

// One thread does all the heads that share a key, so their sums have a fixed order.
int kernel(const arguments *g) {
  const attention *m = &g->forward;
#pragma omp parallel for schedule(dynamic) num_threads(m->threads)
  for (i64 leader = 0; leader < m->batch * m->heads; leader += m->group) {
    clear(of_group(m, &g->grad_key, leader, 0), m->keys, m->depth);
    clear(of_group(m, &g->grad_value, leader, 0), m->keys, m->value_depth);
    memories kept = {.group = -1};
    recall(m, leader, &kept);
    for (i64 head = leader; head < leader + m->group; head++)
      for (i64 first = 0; first < m->queries; first += PANEL) differentiate(g, head, first, &kept);
  }
  return 0;
}
