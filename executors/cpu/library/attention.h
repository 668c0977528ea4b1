// What the tiled attention kernels share: their arguments, and the masked scores of a block of keys.
//
// Scores are held transposed, with a lane for each query. So softmax needs no sum across lanes, the probabilities
// are already a panel for the next product, and keys and values need no transposing.
#pragma once
#include "batches.h"
#include "functions.h"

#define KEYS 96  // a block of scores fits the L1 cache

// A tensor of [batch, head, position, feature], with the reader or writer that any dtype but float32 needs.
typedef struct {
  batch_of_matrices matrices;
  block_function convert;
} operand;

typedef struct {
  i64 threads;
  const panel_routines *panels;
  float *scratch;
  i64 scratch_floats;                                          // of each thread
  i64 batch, heads, group, queries, keys, depth, value_depth;  // `group` heads share their keys and values
  double scale;
  i64 is_causal;
  operand query, key, value, mask, out, logsumexp;  // `mask` is optional, and is read as what it adds to the scores
} attention;

// Hands out a thread's scratch memory, in whole vectors.
INLINE float *take(float **rest, i64 rows, i64 columns) {
  float *start = *rest;
  return *rest += round_up(rows, LANES) * round_up(columns, LANES), start;
}

INLINE matrix from_row(matrix x, i64 row) { return x.first += row * x.row_stride, x; }

// `count` rows of one head from `first` on.
INLINE matrix of_head(const attention *m, const operand *x, float *buffer, i64 head, i64 first, i64 count,
                      i64 features) {
  return fetch(m->heads, &x->matrices, &x->convert, buffer, head, first, count, 0, features);
}

// Stores the transpose of a panel as `count` rows of a head.
static inline void store_panel(const attention *m, const operand *x, float *buffer, i64 head, i64 first, i64 count,
                               i64 features, const float *panel) {
  const i64 start = offset_in(m->heads, &x->matrices, head, first, 0), stride = x->matrices.row_stride;
  if (!x->convert)
    return m->panels->transpose((float *)x->matrices.first + start, stride, panel, PANEL, count, features);
  m->panels->transpose(buffer, features, panel, PANEL, count, features);
  run_block(&x->convert, buffer, features, start, stride, count, features);
}

// The keys or the values of a head. Rows that lie far apart would evict each other, so they are copied together.
static inline matrix compact(const attention *m, const operand *x, i64 head, i64 features, float *to) {
  const matrix found =
      fetch(m->heads / m->group, &x->matrices, &x->convert, to, head / m->group, 0, m->keys, 0, features);
  const i64 stride = round_up(features, LANES);
  if (x->convert || (found.column_stride == 1 && found.row_stride <= stride)) return found;
  m->panels->pack(to, stride, found, m->keys, features);
  return (matrix){to, stride, 1};
}

// One head's keys and values, which a thread keeps while it works on that head or on its group.
typedef struct {
  i64 group;
  matrix key, value;
  float *buffer;  // for a panel's rows of any tensor, on their way through a block function
  float *rest;    // of the thread's scratch memory
} memories;

static inline void recall(const attention *m, i64 head, memories *kept) {
  if (kept->group == head / m->group) return;
  kept->group = head / m->group, kept->rest = m->scratch + omp_get_thread_num() * m->scratch_floats;
  kept->key = compact(m, &m->key, head, m->depth, take(&kept->rest, m->keys, m->depth));
  kept->value = compact(m, &m->value, head, m->value_depth, take(&kept->rest, m->keys, m->value_depth));
  kept->buffer = take(&kept->rest, PANEL, most(most(m->depth, m->value_depth), KEYS));
}

// e^x, for an x that is not much above 0. It gives 0 where the result would be subnormal, and keeps a NaN.
INLINE vec exp_of_negative(vec x) {
  const vec t = x * 0x1.715476p0f;
#ifdef AVX512
  vec r;
  __asm__("vreduceps $9, %1, %0" : "=v"(r) : "v"(t));  // t - floor(t)
#else
  const vec shifted = (t - 0.5f) + 0x1.8p23f, r = t - (shifted - 0x1.8p23f);
#endif
  const vec power =
      ((((0.00186713103f * r + 0.00901702829f) * r + 0.0557999146f) * r + 0.24016445f) * r + 0.693151312f) * r + 1;
#ifdef AVX512
  const u16 is_normal = __builtin_ia32_cmpps512_mask(t, splat_f32(-125), 5 /* not less than */, -1, 4);
  return __builtin_ia32_scalefps512_mask(power, t, (vec){0}, is_normal, 4);
#else
  return (vec)((vi32)(power * power_of_two((vi32)shifted)) & ~(t < -125.0f));
#endif
}

// One panel of queries.
typedef struct {
  i64 head, first, count, width;  // `width` is the count rounded up to whole vectors
  i64 visible;                    // keys
  float *scaled;                  // depth x PANEL
} queries;

// `rows` are the queries of the panel that starts at `first`.
static inline queries pack_queries(const attention *m, i64 head, i64 first, i64 count, matrix rows, float *to) {
  const i64 width = round_up(count, LANES), depth = m->depth;
  const float scale = m->scale;
  m->panels->pack(to, PANEL, transposed(rows), depth, count);
  for (i64 j = 0; j < width; j += LANES)
    for (i64 d = 0; d < depth; d++) store(to + d * PANEL + j, load(to + d * PANEL + j) * scale);
  return (queries){head, first, count, width, m->is_causal ? least(m->keys, first + count) : m->keys, to};
}

// to (+)= a b, where `b` and `to` are panels. Meanwhile it fetches from `ahead`, if given, as much as `a` holds.
static inline void panel_product(const attention *m, float *to, int adds, matrix a, const float *b, i64 rows, i64 depth,
                                 i64 width, const float *ahead) {
  m->panels->multiply(&(product){.rows = rows,
                                 .columns = width,
                                 .depth = depth,
                                 .a = a.first,
                                 .a_stride = a.row_stride,
                                 .a_step = a.column_stride,
                                 .b = b,
                                 .c = to,
                                 .c_stride = PANEL,
                                 .addend = adds ? to : 0,
                                 .addend_stride = PANEL,
                                 .ahead = (const char *)ahead,
                                 .ahead_step = ahead ? 4 * TILE_ROWS : 0,
                                 .ahead_jump = ahead ? 4 * TILE_ROWS * depth : 0});
}

// scores[key][query], for `count` keys from `key` on.
static inline void masked_scores(const attention *m, const queries *q, const memories *kept, i64 key, i64 count,
                                 float *scores, const float *ahead) {
  const batch_of_matrices *masks = &m->mask.matrices;
  if (masks->first) {
    const i64 rows = masks->row_stride ? q->count : 1;
    matrix mask = fetch(m->heads, masks, &m->mask.convert, kept->buffer, q->head, q->first, rows, key, count);
    if (rows == 1) mask.row_stride = 0;
    m->panels->pack(scores, PANEL, transposed(mask), count, q->count);
  }
  panel_product(m, scores, masks->first != 0, from_row(kept->key, key), q->scaled, count, m->depth, q->width, ahead);
  if (m->is_causal)
    for (i64 k = most(0, q->first + 1 - key); k < count; k++)
      for (i64 j = 0, hidden = key + k - q->first; j < least(hidden, q->width); j += LANES)
        store(scores + k * PANEL + j,
              where_f32(first_lanes(hidden - j), splat_f32(-INF), load(scores + k * PANEL + j)));
}
