// out = a b + addend, where `a` has so few rows that the time goes into reading `b`, which is read once and not packed.
#include "batches.h"

typedef struct {
  i64 threads;
  products products;
} arguments;

#define STREAMS 4   // columns of a transposed `b` that are read side by side
#define TOGETHER 8  // and rows of any other `b`
#define AHEAD 256   // floats; the hardware's own prefetching stops at each page

// For a transposed `b`: STREAMS columns of `count` rows. They lie `apart`, so each continues one long stream.
INLINE void dots(const products *m, matrix a, matrix b, i64 apart, i64 columns, float sums_out[][STREAMS],
                 const int count) {
  const float *column[STREAMS];
  vec sums[2][STREAMS];
  UNROLLED for (int s = 0; s < STREAMS; s++) {
    column[s] = b.first + (s * apart < columns ? s * apart : 0) * b.column_stride;
    sums[0][s] = sums[1][s] = (vec){0};
  }
  const i64 depth = m->depth;
  i64 k = 0;
  for (; k + LANES <= depth; k += LANES)
    UNROLLED for (int s = 0; s < STREAMS; s++) {
      __builtin_prefetch(column[s] + k + AHEAD);
      UNROLLED for (int r = 0; r < count; r++) sums[r][s] += load(a.first + r * a.row_stride + k) * load(column[s] + k);
    }
  UNROLLED for (int s = 0; s < STREAMS; s++) UNROLLED for (int r = 0; r < count; r++) {
    if (k < depth)
      sums[r][s] += load_some(a.first + r * a.row_stride + k, depth - k) * load_some(column[s] + k, depth - k);
    sums_out[r][s] = fold_add_f32(sums[r][s]);
  }
}

static void by_columns(const products *m, matrix a, matrix b, matrix addend, matrix out, i64 columns) {
  const i64 apart = ceil_div(columns, STREAMS);
  for (i64 j = 0; j < apart; j++, b.first += b.column_stride)
    for (i64 i = 0; i < m->rows; i += 2) {
      const matrix rows = {a.first + i * a.row_stride, a.row_stride, 1};
      float sums[2][STREAMS];
      if (i + 1 < m->rows) dots(m, rows, b, apart, columns - j, sums, 2);
      else dots(m, rows, b, apart, columns - j, sums, 1);
      for (i64 r = i; r < least(i + 2, m->rows); r++)
        for (i64 s = 0, at = j; s < STREAMS && at < columns; s++, at += apart) {
          const float extra = m->addend.first ? addend.first[r * addend.row_stride + at] : 0;
          ((float *)out.first)[r * out.row_stride + at] = sums[r - i][s] + extra;
        }
    }
}

// Adds `count` rows of `b`, each scaled by its element of `a`, to `from`. Absent, that counts as zero.
INLINE void add_rows(i64 rows, matrix a, matrix b, matrix from, matrix out, i64 columns, const int count) {
  for (i64 j = 0; j < columns; j += LANES) {
    vec of_b[TOGETHER];
    UNROLLED for (int s = 0; s < count; s++) {
      __builtin_prefetch(b.first + (s + count) * b.row_stride + j, 0, 2);
      of_b[s] = load_some(b.first + s * b.row_stride + j, columns - j);
    }
    for (i64 r = 0; r < rows; r++) {
      vec sum = from.first ? load_some(from.first + r * from.row_stride + j, columns - j) : (vec){0};
      UNROLLED for (int s = 0; s < count; s++) sum += a.first[r * a.row_stride + s] * of_b[s];
      store_some((float *)out.first + r * out.row_stride + j, sum, columns - j);
    }
  }
}

// For a `b` stored row after row: the result stays in the cache while the rows stream past.
static void by_rows(const products *m, matrix a, matrix b, matrix addend, matrix out, i64 columns) {
  matrix from = m->addend.first ? addend : (matrix){0};
  for (i64 left = m->depth, count; left > 0;
       left -= count, a.first += count, b.first += count * b.row_stride, from = out) {
    count = left >= TOGETHER ? TOGETHER : 1;
    if (count == 1) add_rows(m->rows, a, b, from, out, columns, 1);
    else add_rows(m->rows, a, b, from, out, columns, TOGETHER);
  }
}

int kernel(const arguments *call) {
  const products *m = &call->products;
  const i64 count = m->outer * m->inner, groups = ceil_div(m->columns, LANES);
#pragma omp parallel num_threads(call->threads) if (count * m->columns * m->depth > 16384)
  {
    const range mine = my_share(count * groups);
    for (i64 task = mine.begin, taken; task < mine.end; task += taken) {
      const i64 index = task / groups, column = task % groups * LANES;
      taken = least(mine.end - task, groups - task % groups);
      const matrix a = member(m->inner, &m->a, index, 0, 0), b = member(m->inner, &m->b, index, 0, column);
      const matrix addend = member(m->inner, &m->addend, index, 0, column);
      const matrix out = member(m->inner, &m->out, index, 0, column);
      (b.row_stride == 1 ? by_columns : by_rows)(m, a, b, addend, out, least(taken * LANES, m->columns - column));
    }
  }
  return 0;
}
