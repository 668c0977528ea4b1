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

#define BLOCK_FLOATS (LANES == 16 ? 131072 : 65536)  // half of the L2 cache, or all of a small one
#define MAX_DEPTH (LANES == 16 ? 768 : 384)
#define PACKED_DEPTH 256  // where `a` is packed too, a wider block pays for that better than a deeper one
#define BAND 96           // rows of `a` that meet all the panels of a block before the next ones are read
#define SCRATCH_FLOATS 157184  // of each thread, on any processor
_Static_assert(BLOCK_FLOATS + (PACKED_DEPTH + 16) * BAND <= SCRATCH_FLOATS, "a block and a band must fit");

// Long steps through a transposed `a` would evict each other from the cache.
INLINE int must_pack_a(const products *m) { return m->a.row_stride == 1 && m->a.column_stride > 16; }

// Copies `rows` rows of a transposed `a`, tile after tile, and has the product read them there.
static void pack_band(product *p, matrix a, float *to, i64 *row_offsets) {
  const i64 tile_floats = p->depth * TILE_ROWS + 2;
  for (i64 i = 0; i < p->rows; i++) row_offsets[i] = i / TILE_ROWS * tile_floats + i % TILE_ROWS;
  p->a = to, p->a_step = TILE_ROWS, p->row_offsets = row_offsets;
  for (i64 k = 0; k < p->depth; k++, a.first += a.column_stride, to += TILE_ROWS) {
    i64 i = 0;
    for (i64 line = 0; line < p->rows; line += 16) __builtin_prefetch(a.first + 8 * a.column_stride + line, 0, 2);
    // Eight floats move at once. The next step overwrites the two that are too many.
    for (float *tile = to; i + 8 <= p->rows; i += TILE_ROWS, tile += tile_floats)
      __builtin_memcpy(tile, a.first + i, 32);
    for (; i < p->rows; i++) to[row_offsets[i]] = a.first[i];
  }
}

// Fills `rows` x `columns` of one result, from `row` and `column`. `columns_next` more will follow.
static void block(const products *m, const panel_routines *panels, float *scratch, i64 index, i64 row, i64 rows,
                  i64 column, i64 columns, i64 columns_next, i64 depth_step) {
  const matrix out = member(m->inner, &m->out, index, row, column),
               addend = member(m->inner, &m->addend, index, row, column);
  i64 row_offsets[BAND];

  // The next columns of a transposed `b`, as in a linear layer, lie in one piece, which is fetched meanwhile.
  const char *ahead = (const char *)member(m->inner, &m->b, index, 0, column + columns).first;
  const int is_one_piece = m->b.row_stride == 1 && m->b.column_stride == m->depth;
  const i64 tiles = ceil_div(rows, TILE_ROWS) * ceil_div(columns, PANEL);
  const i64 ahead_step = is_one_piece ? least(32, ceil_div(4 * columns_next, tiles)) : 0;

  for (i64 k = 0; k < m->depth; k += depth_step) {
    const i64 depth = least(depth_step, m->depth - k);
    for (i64 j = 0; j < columns; j += PANEL)
      panels->pack(scratch + j * depth, PANEL, member(m->inner, &m->b, index, k, column + j), depth,
                   least(PANEL, columns - j));

    for (i64 i = 0; i < rows; i += BAND) {
      const matrix a = member(m->inner, &m->a, index, row + i, k);
      product p = {.rows = least(BAND, rows - i),
                   .depth = depth,
                   .a = a.first,
                   .a_stride = a.row_stride,
                   .a_step = a.column_stride,
                   .c_stride = out.row_stride,
                   .ahead_step = ahead_step,
                   .ahead_jump = ahead_step * depth};
      if (must_pack_a(m)) pack_band(&p, a, scratch + BLOCK_FLOATS, row_offsets);
      for (i64 j = 0; j < columns; j += PANEL) {
        p.columns = least(PANEL, columns - j), p.b = scratch + j * depth;
        p.c = (float *)out.first + i * out.row_stride + j;
        if (k > 0) p.addend = p.c, p.addend_stride = p.c_stride;
        else if (m->addend.first)
          p.addend = addend.first + i * addend.row_stride + j, p.addend_stride = addend.row_stride;
        p.ahead = ahead_step ? ahead : 0, ahead += p.ahead_jump * ceil_div(p.rows, TILE_ROWS);
        panels->multiply(&p);
      }
    }
  }
}

int kernel(const arguments *call) {
  const products *m = &call->products;
  if (call->few_rows && m->rows <= call->few) return call->few_rows(call);
  const i64 count = m->outer * m->inner, panels = ceil_div(m->columns, PANEL);
  const i64 threads = least(call->threads, 1 + count * m->rows * m->columns * m->depth / 131072);
  const i64 steps = ceil_div(m->depth, must_pack_a(m) ? PACKED_DEPTH : MAX_DEPTH);
  const i64 depth_step = round_up(ceil_div(m->depth, steps), LANES);
  // Unless `a` is packed once for each block, a smaller block is better: it leaves room for the next one.
  const i64 block_panels = BLOCK_FLOATS / (must_pack_a(m) ? 1 : 2) / (depth_step * PANEL);
  const i64 parts = row_parts(m->rows, count * panels, threads, must_pack_a(m) ? 0.5f : 0.1f, block_panels);
  const i64 part_rows = round_up(ceil_div(m->rows, parts), TILE_ROWS);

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
