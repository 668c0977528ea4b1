// What the attention kernels share: their arguments, and the masked scores of a block of keys.
//
// Scores are held transposed, with a lane for each query. So softmax needs no sum across lanes, the probabilities
// are already a panel for the next product, and keys and values need no transposing.
#pragma once
#include "batches.h"
#include "functions.h"

#define KEYS 96  // a block of scores fits the L1 cache

enum { NO_MASK = 0, BOOL_MASK = 1, FLOAT_MASK = 2 };

typedef struct {
  i64 threads;
  const panel_routines *panels;
  float *scratch;
  i64 scratch_floats;                                          // of each thread
  i64 batch, heads, group, queries, keys, depth, value_depth;  // `group` heads share their keys and values
  double scale;
  i64 is_causal, mask_kind;
  batch_of_matrices query, key, value, mask, out, logsumexp;
} attention;

INLINE matrix of_head(const attention *m, const batch_of_matrices *batch, i64 head, i64 row) {
  return member(m->heads, batch, head, row, 0);
}

INLINE matrix of_group(const attention *m, const batch_of_matrices *batch, i64 head, i64 row) {
  return member(m->heads / m->group, batch, head / m->group, row, 0);
}

INLINE matrix from_row(matrix x, i64 row) { return x.first += row * x.row_stride, x; }

// The keys or the values of a head. Rows that lie far apart would evict each other, so they are copied together.
static inline matrix compact(const attention *m, const batch_of_matrices *batch, i64 head, i64 features, float *to) {
  const matrix x = of_group(m, batch, head, 0);
  const i64 stride = round_up(features, LANES);
  if (x.column_stride == 1 && x.row_stride <= stride) return x;
  m->panels->pack(to, stride, x, m->keys, features);
  return (matrix){to, stride, 1};
}

// One head's keys and values, which a thread keeps while it works on that head or on its group.
typedef struct {
  i64 group;
  matrix key, value;
  float *rest;  // of the thread's scratch memory
} memories;

static inline void recall(const attention *m, i64 head, memories *kept) {
  if (kept->group == head / m->group) return;
  float *keys = m->scratch + omp_get_thread_num() * m->scratch_floats;
  float *values = keys + m->keys * round_up(m->depth, LANES);
  *kept = (memories){head / m->group, compact(m, &m->key, head, m->depth, keys),
                     compact(m, &m->value, head, m->value_depth, values),
                     values + m->keys * round_up(m->value_depth, LANES)};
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

// What the mask adds to the scores of one query, for `count` keys from `key` on.
static inline vec mask_lanes(const attention *m, i64 mask_row, i64 key, i64 count) {
  const i64 step = m->mask.column_stride, at = mask_row + key * step;
  const u8 *keeps = (const u8 *)m->mask.first + at;
  if (m->mask_kind == FLOAT_MASK && step == 1) return load_some(m->mask.first + at, count);
  if (step == 1 && count >= LANES) {
    vu8 bytes;
    __builtin_memcpy(&bytes, keeps, LANES);
    return (vec)(CONVERT(bytes == 0, vi32) & (vi32)splat_f32(-INF));
  }
  float lanes[LANES] = {0};
  EACH_LANE(least(count, LANES))
    lanes[lane] = m->mask_kind == FLOAT_MASK ? m->mask.first[at + lane * step] : keeps[lane * step] ? 0 : -INF;
  return load(lanes);
}

// In elements, since those of a mask may be bytes or floats.
INLINE i64 mask_row(const attention *m, i64 head, i64 query) {
  return head / m->heads * m->mask.outer_stride + head % m->heads * m->mask.inner_stride + query * m->mask.row_stride;
}

// One panel of queries.
typedef struct {
  i64 head, first, count, width;  // `width` is the count rounded up to whole vectors
  float *scaled;                  // depth x PANEL
} queries;

static inline queries pack_queries(const attention *m, i64 head, i64 first, float *to) {
  const i64 count = least(PANEL, m->queries - first), width = round_up(count, LANES);
  m->panels->pack(to, PANEL, transposed(of_head(m, &m->query, head, first)), m->depth, count);
  for (i64 d = 0; d < m->depth; d++)
    for (i64 j = 0; j < width; j += LANES) store(to + d * PANEL + j, load(to + d * PANEL + j) * (float)m->scale);
  return (queries){head, first, count, width, to};
}

INLINE i64 visible_keys(const attention *m, queries q) {
  return m->is_causal ? least(m->keys, q.first + q.count) : m->keys;
}

// to (+)= a b, where `b` and `to` are panels.
static inline void panel_product(const attention *m, float *to, int adds, matrix a, const float *b, i64 rows, i64 depth,
                                 i64 width) {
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
                                 .addend_stride = PANEL});
}

// scores[key][query], for `count` keys from `key` on. `spare` holds as much as `scores` does.
static inline void masked_scores(const attention *m, queries q, matrix keys, i64 key, i64 count, float *scores,
                                 float *spare) {
  if (m->mask_kind != NO_MASK) {
    const i64 first_row = mask_row(m, q.head, q.first), rows = m->mask.row_stride ? q.count : 1;
    for (i64 i = 0; i < rows; i++)
      for (i64 k = 0; k < count; k += LANES)
        store(spare + i * KEYS + k, mask_lanes(m, first_row + i * m->mask.row_stride, key + k, count - k));
    m->panels->pack(scores, PANEL, (matrix){spare, 1, m->mask.row_stride ? KEYS : 0}, count, q.count);
  }
  panel_product(m, scores, m->mask_kind != NO_MASK, from_row(keys, key), q.scaled, count, m->depth, q.width);
  if (m->is_causal)
    for (i64 k = most(0, q.first + 1 - key); k < count; k++)
      for (i64 j = 0, hidden = key + k - q.first; j < least(hidden, q.width); j += LANES)
        store(scores + k * PANEL + j,
              where_f32(first_lanes(hidden - j), splat_f32(-INF), load(scores + k * PANEL + j)));
}
