// out = a b, where `b` holds 4-bit numbers as torch packs them, which are unpacked and scaled in registers.
//
// The columns lie in blocks. A row of a block is `half` bytes: their low bits are its first half, and their high bits
// the second. Each `group` of rows has a scale and a zero for each column, and a number q stands for (q - 8) s + z.
#include "streams.h"

#define BAND 32  // rows of `a` that are widened at once
#define TILE 4   // rows whose sums stay in registers

typedef struct {
  i64 threads, rows, columns, depth, group, half;
  const element *a;
  i64 a_stride;
  const u8 *b;
  const element *scales_and_zeros;  // [depth / group][columns][2]
  element *out;
  float *scratch;  // BAND rows for each thread
} arguments;

// LANES bytes of each row of a block, which give two vectors of columns.
typedef struct {
  const u8 *b;
  i64 column;
  i64 ahead, pace;  // meanwhile `pace` bytes are fetched for each pair of rows, from `ahead` on
} strip;

// A lone row has two sets of sums, so that enough additions are under way at once.
INLINE void multiply(const arguments *m, strip x, const float *a, i64 row, const int count) {
  const i64 half = m->half, depth = m->depth, group = m->group;
  const element *pairs = m->scales_and_zeros + 2 * x.column;
  const u8 *ahead = x.b + x.ahead;
  vec sums[TILE][2], scale[2], zero[2];
  UNROLLED for (int r = 0; r < TILE; r++) sums[r][0] = sums[r][1] = (vec){0};
  for (i64 k = 0; k < depth; pairs += 2 * m->columns) {
    UNROLLED for (int v = 0; v < 2; v++) {
      const element *p = pairs + 2 * v * half;
      __builtin_prefetch(p + 4 * half, 0, 2);
      scale[v] = every_other(widen(p), widen(p + LANES), 0);
      zero[v] = every_other(widen(p), widen(p + LANES), 1) - 8 * scale[v];
    }
    for (const i64 end = k + group; k < end; k += 2, ahead += x.pace) {
      __builtin_prefetch(ahead, 0, 2);
      UNROLLED for (int odd = 0; odd < 2; odd++, x.b += half) {
        const vi32 bytes = extend_bytes(x.b);
        const vec low = CONVERT(bytes & 15, vec) * scale[0] + zero[0];
        const vec high = CONVERT(bytes >> 4, vec) * scale[1] + zero[1];
        UNROLLED for (int r = 0; r < count; r++) {
          vec *sum = sums[count == 1 ? odd : r];
          sum[0] += a[r * depth + k + odd] * low, sum[1] += a[r * depth + k + odd] * high;
        }
      }
    }
  }
  UNROLLED for (int r = 0; r < count; r++) UNROLLED for (int v = 0; v < 2; v++) {
    const vec sum = count == 1 ? sums[0][v] + sums[1][v] : sums[r][v];
    store_rounded(m->out + (row + r) * m->columns + x.column + v * half, sum, LANES);
  }
}

// The first pass over a block brings it into the cache, so all the passes together fetch the next one.
static void multiply_block(const arguments *m, i64 block, const float *a, i64 first_row, i64 rows) {
  const i64 bytes = m->depth * m->half, passes = m->half / LANES * ceil_div(rows, TILE);
  strip x = {.ahead = bytes, .pace = ceil_div(2 * m->half, passes)};
  for (i64 lane = 0; lane < m->half; lane += LANES)
    for (i64 r = 0; r < rows; r += TILE, x.ahead += bytes / passes) {
      x.b = m->b + block * bytes + lane, x.column = 2 * block * m->half + lane;
#define ROWS(count) if (count == least(rows - r, TILE)) multiply(m, x, a + r * m->depth, first_row + r, count)
      ROWS(1); ROWS(2); ROWS(3); ROWS(4);
    }
}

static void work(const void *given) {
  const arguments *m = given;
  const range mine = my_share(m->columns / (2 * m->half));
  float *a = m->scratch + omp_get_thread_num() * least(m->rows, BAND) * m->depth;
  for (i64 first = 0; first < m->rows; first += BAND) {
    const i64 rows = least(BAND, m->rows - first);
    for (i64 r = 0; r < rows; r++)
      for (i64 k = 0; k < m->depth; k += LANES)
        store(a + r * m->depth + k, widen(m->a + (first + r) * m->a_stride + k));
    for (i64 block = mine.begin; block < mine.end; block++) multiply_block(m, block, a, first, rows);
  }
}

int kernel(const arguments *m) { return on_each_thread(work, m, m->columns * m->depth); }
