// out = a b + addend, for batches of float32 matrices of any strides.
//
// Each thread packs its own block of b into panels that stay in its L2 cache, so threads never wait for each other.
// No sum is split between threads, so the result is the same for any number of them.
#include "batches.h"

typedef struct arguments {
  i64 threads;
  products products;
  const panel_routines *panels;
  float *scratch;
  int (*few_rows)(const struct arguments *);  // optional: takes over when there are at most `few` rows
  i64 few;
} arguments;

#ifndef BLOCK_FLOATS
#define BLOCK_FLOATS (LANES == 16 ? 65536 : 32768)
#endif
#ifndef MAX_DEPTH
#define MAX_DEPTH (LANES == 16 ? 768 : 384)
#endif
#define BAND 48  // rows of a that meet all the panels of a block before the next ones are read
#define SCRATCH_FLOATS 131072

// Fills `rows` x `columns` of one result, from `row` and `column`. `columns_next` more will follow.
static void block(const products *m, const panel_routines *panels, float *scratch, i64 index, i64 row, i64 rows, i64 column,
                  i64 columns, i64 columns_next, i64 depth_step) {
  float *packed_b = scratch, *packed_a = scratch + BLOCK_FLOATS;
  const matrix out = member(m->inner, &m->out, index, row, column), addend = member(m->inner, &m->addend, index, row, column);

  // The next columns of a transposed b, as in a linear layer, lie in one piece: spread their fetching over this block.
  const char *ahead = (const char *)member(m->inner, &m->b, index, 0, column + columns).first;
  const i64 steps = ceil_div(rows, TILE_ROWS) * ceil_div(columns, PANEL) * m->depth;
  const int is_one_piece = m->b.row_stride == 1 && m->b.column_stride == m->depth;
  const i64 ahead_step = is_one_piece ? least(64, ceil_div(4 * columns_next * m->depth, steps)) : 0;

  for (i64 k = 0; k < m->depth; k += depth_step) {
    const i64 depth = least(depth_step, m->depth - k);
    for (i64 j = 0; j < columns; j += PANEL)
      panels->pack(packed_b + j * depth, PANEL, member(m->inner, &m->b, index, k, column + j), depth, least(PANEL, columns - j));

    for (i64 i = 0; i < rows; i += BAND) {
      const matrix a = member(m->inner, &m->a, index, row + i, k);
      product p = {.rows = least(BAND, rows - i), .depth = depth, .b_stride = PANEL, .c_stride = out.row_stride};
      p.a = a.first, p.a_stride = a.row_stride, p.a_step = a.column_stride;
      if (a.column_stride > BAND) {  // long steps would evict each other from the cache
        panels->pack(packed_a, BAND, (matrix){a.first, a.column_stride, a.row_stride}, depth, p.rows);
        p.a = packed_a, p.a_stride = 1, p.a_step = BAND;
      }
      for (i64 j = 0; j < columns; j += PANEL) {
        p.columns = least(PANEL, columns - j);
        p.b = packed_b + j * depth;
        p.c = (float *)out.first + i * out.row_stride + j;
        if (k > 0) p.addend = p.c, p.addend_stride = p.c_stride;
        else if (m->addend.first) p.addend = addend.first + i * addend.row_stride + j, p.addend_stride = addend.row_stride;
        if (ahead_step) p.ahead = ahead, p.ahead_step = ahead_step, p.ahead_jump = ahead_step * depth;
        panels->multiply(&p);
        ahead += p.ahead_jump * ceil_div(p.rows, TILE_ROWS);
      }
    }
  }
}

int kernel(const arguments *call) {
  const products *m = &call->products;
  if (call->few_rows && m->rows <= call->few) return call->few_rows(call);
  const i64 count = m->outer * m->inner, panels = ceil_div(m->columns, PANEL);
  const i64 threads = least(call->threads, 1 + count * m->rows * m->columns * m->depth / 131072);
  const i64 parts = row_parts(m->rows, count * panels, threads), part_rows = round_up(ceil_div(m->rows, parts), TILE_ROWS);
  const i64 depth_step = round_up(ceil_div(m->depth, ceil_div(m->depth, MAX_DEPTH)), LANES);
  const i64 block_panels = BLOCK_FLOATS / (depth_step * PANEL);

#pragma omp parallel num_threads(call->threads) if (threads > 1)
  {
    const range mine = my_share(count * parts * panels);
    float *scratch = call->scratch + omp_get_thread_num() * SCRATCH_FLOATS;
    for (i64 task = mine.begin, taken; task < mine.end; task += taken) {
      const i64 panel = task % panels, row = task / panels % parts * part_rows;
      const i64 left = least(mine.end - task, panels - panel);
      taken = ceil_div(left, ceil_div(left, block_panels));
      const i64 column = panel * PANEL, columns = least(taken * PANEL, m->columns - column);
      if (row < m->rows)
        block(m, call->panels, scratch, task / panels / parts, row, least(part_rows, m->rows - row), column, columns,
              least(taken, left - taken) * PANEL, depth_step);
    }
  }
  return 0;
}
