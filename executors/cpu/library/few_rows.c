// out = a b + addend, where `a` has so few rows that the time goes into reading `b`, which is read once and not packed.
//
// `b` is widened in registers. With B_IS_READ it has no plain form in memory, and `read_b` gives a piece at a time.
// With a transposed `b`, the result may be transposed too, which serves a product of few columns.
#include "batches.h"
#include "streams.h"

typedef struct {
  i64 threads;
  products products;  // `out` is float32, as is `addend`. With `finish`, it only holds the sums for that
  block_function read_a, read_b, finish;
  // A `b` of short rows may be cut into slabs of whole rows, since memory is slow to give each thread a part of a row.
  i64 slabs;
  float *slab_sums;  // [slabs][rows][columns], if there are several
} arguments;

#define FEW_ROWS 8
#define STREAMS 4   // columns of a transposed `b` that are read side by side
#define TOGETHER 8  // and rows of any other `b`
#define STEP (2 * LANES)
#define AHEAD (64 * LANES)  // bytes; the hardware's own prefetching stops at each page
#define A_FLOATS 16384
#ifdef B_IS_READ
#define PIECE 1024
#define BUFFER(lines) _Alignas(CACHE_LINE) float buffer[lines * PIECE]
#else
#define PIECE ((i64)1 << 40)
#define BUFFER(lines) float *const buffer = 0
#endif

// Only the loops for one layout of `b` are built.
#ifndef B_IS_TRANSPOSED
#define B_IS_TRANSPOSED 0
#endif

// Two bfloat16 numbers lie in one lane, and each takes one operation to get at. So `a` is split into even and odd too.
enum { IS_PAIRED_bf16 = 1, IS_PAIRED_f32 = 0, IS_PAIRED_f16 = 0, IS_PAIRED_i8 = 0, IS_PAIRED_u8 = 0 };
#define IS_PAIRED OF_TYPE(IS_PAIRED_, STREAMED)

// A part of one product: some columns, over a stretch of the depth.
typedef struct {
  const arguments *call;
  i64 rows, columns, depth;
  float *a;  // in rows of `a_stride`, padded with zeros to whole steps
  i64 a_stride, b_start;
  matrix from, out;  // the sums start from the first, or from zero if it is absent
} part;

// `count` lines of `b`, of `length` elements each. They lie `*step` apart, from the element `start` on.
INLINE const element *lines_of_b(const arguments *call, i64 start, i64 *step, i64 count, i64 length, float *buffer) {
#ifdef B_IS_READ
  run_block(&call->read_b, buffer, PIECE, start, *step, count, length);
  *step = PIECE;
  return buffer;
#else
  return (const element *)call->products.b.first + start;
#endif
}

INLINE void fetch_step(const void *p) {
  UNROLLED for (int line = 0; line < STEP * sizeof(element); line += CACHE_LINE) __builtin_prefetch(p + line);
}

INLINE vec half_of_step(const element *p, const int half) {
  if (!IS_PAIRED) return widen(p + half * LANES);
  vu32 pairs;
  __builtin_memcpy(&pairs, p, sizeof pairs);
  return (vec)(half ? pairs & 0xffff0000 : pairs << 16);
}

// A lone row has a sum for each half of a step, so that enough additions are under way at once.
INLINE void add_step(vec sums[][STREAMS], const float *a, i64 stride, const element *column[], i64 k, const int count) {
  vec of_a[2][2];
  UNROLLED for (int r = 0; r < count; r++) UNROLLED for (int half = 0; half < 2; half++)
    of_a[r][half] = in_register(load(a + r * stride + half * LANES));
  UNROLLED for (int s = 0; s < STREAMS; s++) UNROLLED for (int half = 0; half < 2; half++) {
    const vec b = in_register(half_of_step(column[s] + k, half));
    UNROLLED for (int r = 0; r < count; r++) sums[count == 1 ? half : r][s] += of_a[r][half] * b;
  }
}

// `count` rows, from `row` on, times STREAMS columns. `ends` hold what those have beyond whole steps.
// Meanwhile `pace` bytes of each stream are fetched at each step, from `ahead` on.
INLINE void dots(const part *p, i64 row, const element *column[], const element *ends[], i64 ahead, i64 pace,
                 vec *results, const int count) {
  vec sums[2][STREAMS];
  UNROLLED for (int s = 0; s < STREAMS; s++) sums[0][s] = sums[1][s] = (vec){0};
  const float *a = p->a + row * p->a_stride;
  const i64 whole = p->depth / STEP * STEP;
  for (i64 k = 0; k < whole; k += STEP, ahead += pace) {
    UNROLLED for (int s = 0; s < STREAMS; s++) fetch_step((const char *)column[s] + ahead);
    add_step(sums, a + k, p->a_stride, column, k, count);
  }
  if (whole < p->depth) add_step(sums, a + whole, p->a_stride, ends, 0, count);
  UNROLLED for (int s = 0; s < STREAMS; s++) if (count == 1) sums[0][s] += sums[1][s];
  UNROLLED for (int r = 0; r < count; r++) results[r] = lane_sums(sums[r], STREAMS);
}

// For a transposed `b`. The columns that are read together lie `apart`, so each continues one long stream.
static void by_columns(const part p) {
  const i64 rows = p.rows, apart = ceil_div(p.columns, STREAMS), passes = ceil_div(rows, 2), odd = p.depth % STEP;
  const i64 bytes = p.depth * sizeof(element), share = bytes / passes, pace = ceil_div(STEP * sizeof(element), passes);
  const i64 stride = p.call->products.b.column_stride;
  element padded[STREAMS][STEP] = {0};
  const element *column[STREAMS], *ends[STREAMS] = {padded[0], padded[1], padded[2], padded[3]};
  BUFFER(STREAMS);
  for (i64 j = 0, streams = STREAMS; j < apart; j++) {
    while (j + (streams - 1) * apart >= p.columns) streams--;
    i64 step = apart * stride;
    const element *first = lines_of_b(p.call, p.b_start + j * stride, &step, streams, p.depth, buffer);
    UNROLLED for (int s = 0; s < STREAMS; s++) {
      column[s] = first + (s < streams ? s * step : 0);
      if (odd) __builtin_memcpy(padded[s], column[s] + p.depth - odd, odd * sizeof(element));
    }
    // The later passes find these columns in the cache, so all the passes together fetch the next ones.
    for (i64 i = 0, ahead = passes > 1 ? bytes : AHEAD; i < rows; i += 2, ahead += share) {
      vec sums[2];
      if (i + 1 < rows) dots(&p, i, column, ends, ahead, pace, sums, 2);
      else dots(&p, i, column, ends, ahead, pace, sums, 1);
      for (i64 r = i; r < least(i + 2, rows); r++)
        for (i64 s = 0, at = j; s < streams; s++, at += apart) {
          const float before = p.from.first ? p.from.first[r * p.from.row_stride + at * p.from.column_stride] : 0;
          ((float *)p.out.first)[r * p.out.row_stride + at * p.out.column_stride] = sums[r - i][s] + before;
        }
    }
  }
}

// Some rows of `b`, and their factors: TOGETHER for each row of `a`.
typedef struct {
  const element *b;
  const float *a;
  i64 b_step, count;
} lines;

// Adds the lines to `count` rows of the sums, from `row` on, and `width` columns, from `j` on.
INLINE void add_lines(const part *p, lines x, i64 row, i64 j, i64 width, const int count) {
  vec sums[4][2];
  UNROLLED for (int r = 0; r < count; r++) UNROLLED for (int v = 0; v < 2; v++) {
    const i64 at = (row + r) * p->from.row_stride + j + v * LANES;
    sums[r][v] = p->from.first ? load_some(p->from.first + at, width - v * LANES) : (vec){0};
  }
  UNROLLED for (i64 s = 0; s < x.count; s++) {
    const element *b = x.b + s * x.b_step + j;
    if (row == 0) fetch_step((const char *)b + AHEAD);
    const vec low = width == STEP ? widen(b) : widen_some(b, width);
    const vec high = width == STEP ? widen(b + LANES) : widen_some(b + LANES, width - LANES);
    UNROLLED for (int r = 0; r < count; r++) {
      const float factor = x.a[(row + r) * TOGETHER + s];
      sums[r][0] += factor * low, sums[r][1] += factor * high;
    }
  }
  UNROLLED for (int r = 0; r < count; r++) UNROLLED for (int v = 0; v < 2; v++)
    store_some((float *)p->out.first + (row + r) * p->out.row_stride + j + v * LANES, sums[r][v], width - v * LANES);
}

// Adds `count` rows of `b`, which lie `apart`, from `k` on. The sums stay in the cache while those stream past.
INLINE void add_rows(const part *p, i64 k, i64 apart, float *buffer, const int count) {
  const i64 stride = p->call->products.b.row_stride, whole = p->columns / STEP * STEP;
  float factors[FEW_ROWS * TOGETHER];
  for (i64 r = 0; r < p->rows; r++)
    UNROLLED for (int s = 0; s < count; s++) factors[r * TOGETHER + s] = p->a[r * p->a_stride + k + s * apart];
  lines x = {.a = factors, .b_step = apart * stride, .count = count};
  x.b = lines_of_b(p->call, p->b_start + k * stride, &x.b_step, count, p->columns, buffer);
  if (p->rows == 1)
    for (i64 j = 0; j < whole; j += STEP) add_lines(p, x, 0, j, STEP, 1);
  else
    for (i64 j = 0, r; j < whole; j += STEP) {
      for (r = 0; r + 4 <= p->rows; r += 4) add_lines(p, x, r, j, STEP, 4);
      for (; r < p->rows; r++) add_lines(p, x, r, j, STEP, 1);
    }
  if (whole < p->columns)
    for (i64 r = 0; r < p->rows; r++) add_lines(p, x, r, whole, p->columns - whole, 1);
}

// For a `b` stored row after row. As above, the rows that are read together lie apart.
static void by_rows(part p) {
  const i64 apart = p.depth / TOGETHER;
  BUFFER(TOGETHER);
  for (i64 k = 0; k < apart; k++, p.from = p.out) add_rows(&p, k, apart, buffer, TOGETHER);
  for (i64 k = apart * TOGETHER; k < p.depth; k++, p.from = p.out) add_rows(&p, k, 0, buffer, 1);
}

static void stage_a(const part *p, i64 start, int is_paired) {
  const products *m = &p->call->products;
  if (p->call->read_a) run_block(&p->call->read_a, p->a, p->a_stride, start, m->a.row_stride, m->rows, p->depth);
  for (i64 r = 0; r < m->rows; r++) {
    float *to = p->a + r * p->a_stride;
    const float *from = p->call->read_a ? to : m->a.first + start + r * m->a.row_stride;
    for (i64 k = 0; k < p->depth; k += STEP) {
      const vec x = load_some(from + k, p->depth - k), y = load_some(from + k + LANES, p->depth - k - LANES);
      store(to + k, is_paired ? every_other(x, y, 0) : x), store(to + k + LANES, is_paired ? every_other(x, y, 1) : y);
    }
  }
}

// out = from + some columns of one product, over a range of the depth.
static void multiply(const arguments *call, i64 index, range columns, range depth, matrix from, matrix out) {
  const products *m = &call->products;
  _Alignas(CACHE_LINE) float a[A_FLOATS];
  const i64 longest = least(A_FLOATS / m->rows / STEP * STEP, PIECE);
  part p = {call, m->rows, columns.end - columns.begin, .a = a, .from = from, .out = out};
  for (i64 k = depth.begin; k < depth.end; k += p.depth, p.from = out) {
    p.depth = least(longest, depth.end - k), p.a_stride = round_up(p.depth, STEP);
    p.b_start = offset_in(m->inner, &m->b, index, k, columns.begin);
    stage_a(&p, offset_in(m->inner, &m->a, index, 0, k), IS_PAIRED && B_IS_TRANSPOSED);
    if (B_IS_TRANSPOSED) by_columns(p);
    else by_rows(p);
  }
}

// The last slabs of a short sum get no rows, and so no sums.
INLINE i64 slab_depth(const arguments *call) { return round_up(ceil_div(call->products.depth, call->slabs), TOGETHER); }

static void sum_slab(const arguments *call, i64 slab, range columns) {
  const products *m = &call->products;
  const i64 each = slab_depth(call);
  const matrix out = {call->slab_sums + slab * m->rows * m->columns + columns.begin, m->columns, 1};
  multiply(call, 0, columns, (range){slab * each, least(m->depth, (slab + 1) * each)}, (matrix){0}, out);
}

static void add_slabs(const arguments *call, range columns, matrix addend, matrix out) {
  const products *m = &call->products;
  const i64 filled = ceil_div(m->depth, slab_depth(call));
  for (i64 r = 0; r < m->rows; r++)
    for (i64 j = 0, left = columns.end - columns.begin; left > 0; j += LANES, left -= LANES) {
      vec sum = addend.first ? load_some(addend.first + r * addend.row_stride + j, left) : (vec){0};
      for (i64 slab = 0; slab < filled; slab++)
        sum += load_some(call->slab_sums + (slab * m->rows + r) * m->columns + columns.begin + j, left);
      store_some((float *)out.first + r * out.row_stride + j, sum, left);
    }
}

static void complete(const arguments *call, i64 index, range columns) {
  const products *m = &call->products;
  const matrix out = member(m->inner, &m->out, index, 0, columns.begin);
  const matrix addend = m->addend.first ? member(m->inner, &m->addend, index, 0, columns.begin) : (matrix){0};
  if (!B_IS_TRANSPOSED && call->slabs > 1) add_slabs(call, columns, addend, out);
  else multiply(call, index, columns, (range){0, m->depth}, addend, out);
  if (!call->finish) return;
  const i64 count = columns.end - columns.begin, by_column = out.column_stride > 1;
  const i64 stride = by_column ? out.column_stride : out.row_stride;
  run_block(&call->finish, (float *)out.first, stride, out.first - m->out.first, stride, by_column ? count : m->rows,
            by_column ? m->rows : count);
}

// Does this thread's share of the columns of `count` matrices.
static void share_columns(const arguments *call, i64 count, void (*run)(const arguments *, i64, range)) {
  const i64 columns = call->products.columns, groups = ceil_div(columns, MOST_LANES);
  const range mine = my_share(count * groups);
  for (i64 task = mine.begin, taken; task < mine.end; task += taken) {
    const i64 first = task % groups * MOST_LANES;
    taken = least(least(mine.end - task, groups - task % groups), PIECE / MOST_LANES);
    run(call, task / groups, (range){first, least(first + taken * MOST_LANES, columns)});
  }
}

static void work(const void *given) {
  const arguments *call = given;
  if (!call->products.rows) return;
  if (!B_IS_TRANSPOSED && call->slabs > 1) {
    share_columns(call, call->slabs, sum_slab);
#pragma omp barrier
  }
  share_columns(call, call->products.outer * call->products.inner, complete);
}

int kernel(const arguments *call) {
  const products *m = &call->products;
  return on_each_thread(work, call, m->outer * m->inner * m->columns * m->depth);
}
