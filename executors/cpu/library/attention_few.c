// Attention for a few queries, as in decoding, where the time goes into reading the keys and values.
//
// A task is a chunk of one head's keys, with all the queries that share them, so each key is read once. The chunks'
// results are then combined in order. A cache that grows is joined with its new rows in the same pass.
#include "attention.h"
#include "streams.h"

#define CHUNK 128  // keys
#define BLOCK 16   // keys that are widened at once
#define WIDTH 64   // features; a row of scratch memory is a multiple of this
#define MIXED (LANES == 16 ? 4 : 8)  // vectors of a result that stay in registers
#define CACHED_BYTES 65536           // a larger joined tensor will have left the cache before it is read again

enum { MASK_OF_BOOLS = 1, MASK_OF_FLOATS = 2, MASK_OF_ELEMENTS = 3 };

typedef struct {
  element *first;
  i64 batch_stride, head_stride, row_stride;
} heads;

// The keys or the values: `old_rows` rows of `old`, then those of `new`. If `joined` is there, all are stored in it.
typedef struct {
  i64 features, old_rows;
  heads old, new, joined;
} memory;

typedef struct {
  i64 threads;
  float *scratch;
  i64 scratch_floats;  // of each thread
  float *partials;     // for each task and query: the mixed values, then a vector for the peak and the total
  i64 batch, key_heads, group, queries, keys;
  double scale;
  i64 is_causal, mask_kind;
  const void *mask;
  i64 mask_strides[4];
  heads query, out;
  memory key, value;
} arguments;

typedef struct {
  i64 batch, key_head, begin, end;
} chunk;

INLINE element *row_of(const heads *x, i64 batch, i64 head, i64 row) {
  return x->first + batch * x->batch_stride + head * x->head_stride + row * x->row_stride;
}

INLINE void widen_row(float *to, const element *from, i64 features) {
  i64 d = 0;
  for (; d + LANES <= features; d += LANES) store(to + d, widen(from + d));
  if (d < features) store(to + d, widen_some(from + d, features - d));
}

// Stores that pass the cache by needn't first read the lines that they fill.
INLINE void copy_row(element *to, const element *from, i64 bytes, int passes_cache) {
#ifdef __AVX__
  typedef float piece __attribute__((vector_size(32), aligned(1)));
  if (!(((i64)to | bytes) % CACHE_LINE)) {
    for (i64 i = 0; i < bytes / 32; i++)
      if (passes_cache) __asm__("vmovntps %1, %0" : "=m"(((piece *)to)[i]) : "x"(((const piece *)from)[i]));
      else ((piece *)to)[i] = ((const piece *)from)[i];
    return;
  }
#endif
  __builtin_memcpy(to, from, bytes);
}

// Widens the rows of a block, and fetches as many rows of `next`, from `next_row` on.
static void stage(const arguments *m, const memory *x, chunk c, i64 first, float *to, const memory *next,
                  i64 next_row) {
  const i64 features = x->features, bytes = features * sizeof(element), stride = round_up(features, WIDTH);
  const int passes_cache = m->batch * m->key_heads * m->keys * bytes > CACHED_BYTES;
  const element *ahead = row_of(&next->old, c.batch, c.key_head, next_row);
  const element *old = row_of(&x->old, c.batch, c.key_head, 0), *new = row_of(&x->new, c.batch, c.key_head, 0);
  element *joined = row_of(&x->joined, c.batch, c.key_head, 0);
  for (i64 k = first; k < least(first + BLOCK, c.end); k++, to += stride, ahead += next->old.row_stride) {
    const element *from = k < x->old_rows ? old + k * x->old.row_stride : new + (k - x->old_rows) * x->new.row_stride;
    for (i64 line = 0; line < bytes; line += CACHE_LINE) __builtin_prefetch((const char *)ahead + line, 0, 2);
    widen_row(to, from, features);
    if (x->joined.first) copy_row(joined + k * x->joined.row_stride, from, bytes, passes_cache);
  }
}

// The products of a query with LANES keys.
INLINE vec dots(const float *query, const float *keys, i64 depth) {
  const i64 stride = round_up(depth, WIDTH);
  vec sums[LANES];
  UNROLLED for (int k = 0; k < LANES; k++) sums[k] = (vec){0};
  for (i64 d = 0; d < depth; d += LANES)
    UNROLLED for (int k = 0; k < LANES; k++) sums[k] += load(query + d) * load(keys + k * stride + d);
  return lane_sums(sums, LANES);
}

// What the mask adds to the scores of `count` keys, the first of which has its element `at`.
static vec mask_at(const arguments *m, i64 at, int count) {
  const i64 step = m->mask_strides[3];
#define LANES_OF(type, stored) (step == 1 ? OF_TYPE(load_, type)((const stored *)m->mask + at, 1, count) \
                                          : OF_TYPE(load_, type)((const stored *)m->mask + at, step, count))
  if (m->mask_kind == MASK_OF_BOOLS) return (vec)((LANES_OF(u8, u8) == 0) & (vi32)splat_f32(-INF));
  return m->mask_kind == MASK_OF_FLOATS ? LANES_OF(f32, f32) : LANES_OF(STREAMED, element);
}

// Turns a query's products into weights, and notes their peak and total.
static void weigh(const arguments *m, chunk c, i64 row, float *scores, float *notes) {
  const i64 head = c.key_head * m->group + row / m->queries, query = row % m->queries, *step = m->mask_strides;
  const i64 count = c.end - c.begin, visible = m->is_causal ? least(count, query + 1 - c.begin) : count;
  const i64 mask_start = c.batch * step[0] + head * step[1] + query * step[2] + c.begin * step[3];
  vec peak = splat_f32(-INF), total = {0};
  for (i64 k = 0; k < count; k += LANES) {
    vec score = load(scores + k) * (float)m->scale;
    if (m->mask_kind) score += mask_at(m, mask_start + k * step[3], least(LANES, count - k));
    if (k + LANES > visible) score = where_f32(first_lanes(visible - k), score, splat_f32(-INF));
    store(scores + k, score);
    peak = raise_f32(peak, score);
  }
  const float highest = fold_maximum_f32(peak), level = highest == -INF ? 0 : highest;
  for (i64 k = 0; k < count; k += LANES) {
    const vec weight = exp_of_negative(load(scores + k) - level);
    store(scores + k, weight);
    total += weight;
  }
  notes[0] = highest, notes[1] = fold_add_f32(total);
}

INLINE void mix(float *mixed, int adds, const float *weights, const float *values, i64 count, i64 features) {
  const i64 stride = round_up(features, WIDTH);
  for (i64 d = 0; d < features; d += MIXED * LANES) {
    vec sums[MIXED];
    UNROLLED for (int v = 0; v < MIXED; v++) sums[v] = adds ? load(mixed + d + v * LANES) : (vec){0};
    for (i64 k = 0; k < count; k++)
      UNROLLED for (int v = 0; v < MIXED; v++) sums[v] += weights[k] * load(values + k * stride + d + v * LANES);
    UNROLLED for (int v = 0; v < MIXED; v++) store(mixed + d + v * LANES, sums[v]);
  }
}

static void attend(const arguments *m, chunk c, float *partial) {
  const i64 rows = m->group * m->queries, depth = m->key.features, stride = round_up(depth, WIDTH);
  const i64 width = round_up(m->value.features, WIDTH), partial_stride = width + MOST_LANES;
  float *queries = m->scratch + omp_get_thread_num() * m->scratch_floats;
  float *scores = queries + rows * stride, *block = scores + rows * CHUNK;
  for (i64 r = 0; r < rows; r++) {
    const i64 head = c.key_head * m->group + r / m->queries;
    widen_row(queries + r * stride, row_of(&m->query, c.batch, head, r % m->queries), depth);
  }

  for (i64 k = c.begin; k < c.end; k += BLOCK) {
    stage(m, &m->key, c, k, block, &m->value, k);
    for (i64 i = 0; i < least(BLOCK, c.end - k); i += LANES)
      for (i64 r = 0; r < rows; r++)
        store(scores + r * CHUNK + k - c.begin + i, dots(queries + r * stride, block + i * stride, depth));
  }
  for (i64 r = 0; r < rows; r++) weigh(m, c, r, scores + r * CHUNK, partial + r * partial_stride + width);
  for (i64 k = c.begin; k < c.end; k += BLOCK) {
    stage(m, &m->value, c, k, block, &m->key, k - c.begin + c.end);
    for (i64 r = 0; r < rows; r++)
      mix(partial + r * partial_stride, k > c.begin, scores + r * CHUNK + k - c.begin, block, least(BLOCK, c.end - k),
          m->value.features);
  }
}

// One query's result, from those of its chunks. `index` counts the queries of all heads.
static void combine(const arguments *m, i64 index, i64 chunks) {
  const i64 rows = m->group * m->queries, features = m->value.features, width = round_up(features, WIDTH);
  const i64 apart = rows * (width + MOST_LANES), head = index / m->queries, heads = m->key_heads * m->group;
  float *first = m->partials + index / rows * chunks * apart + index % rows * (width + MOST_LANES);
  float peak = -INF, total = 0;
  for (i64 c = 0; c < chunks; c++) peak = first[c * apart + width] > peak ? first[c * apart + width] : peak;
  for (i64 c = 0; c < chunks; c++) {
    float *notes = first + c * apart + width;
    notes[2] = exp_of_negative(splat_f32(notes[0] - (peak == -INF ? 0 : peak)))[0];
    total += notes[2] * notes[1];
  }
  const float factor = total == 0 ? 0 : 1 / total;  // all keys are masked
  element *out = row_of(&m->out, head / heads, head % heads, index % m->queries);
  for (i64 d = 0; d < features; d += LANES) {
    vec sum = {0};
    for (i64 c = 0; c < chunks; c++) sum += first[c * apart + width + 2] * load(first + c * apart + d);
    store_rounded(out + d, sum * factor, least(LANES, features - d));
  }
}

static void work(const void *given) {
  const arguments *m = given;
  const i64 rows = m->group * m->queries, groups = m->batch * m->key_heads;
  const i64 keys = m->is_causal ? least(m->keys, m->queries) : m->keys;
  const i64 chunks = ceil_div(keys, CHUNK), each = round_up(ceil_div(keys, chunks), BLOCK);
  range mine = my_share(groups * chunks);
  for (i64 task = mine.begin; task < mine.end; task++) {
    const i64 group = task / chunks, begin = task % chunks * each;
    const chunk c = {group / m->key_heads, group % m->key_heads, begin, least(keys, begin + each)};
    attend(m, c, m->partials + task * rows * (round_up(m->value.features, WIDTH) + MOST_LANES));
  }
#ifdef __AVX__
  __asm__ volatile("sfence" ::: "memory");
#endif
  if (chunks == 1) mine.begin *= rows, mine.end *= rows;
  else {
#pragma omp barrier
    mine = my_share(groups * rows);
  }
  for (i64 index = mine.begin; index < mine.end; index++) combine(m, index, chunks);
}

int kernel(const arguments *m) {
  const i64 rows = m->batch * m->key_heads * m->group * m->queries;
  return rows ? on_each_thread(work, m, rows * m->keys * m->key.features) : 0;
}
