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

#define BLOCK_FLOATS (LANES == 16 ? 65536 : 32768)  // a quarter of the L2 cache, or half
#define MAX_DEPTH (LANES == 16 ? 768 : 384)
#define PACKED_DEPTH 256  // where `a` is packed too, a wider block pays for that better than a deeper one
#define BAND 96           // rows of `a` that meet all the panels of a block before the next ones are read
#define SCRATCH_FLOATS (65536 + PACKED_DEPTH * BAND)

// Long steps through a transposed `a` would evict each other from the cache.
INLINE int must_pack_a(const products *m) { return m->a.column_stride > BAND; }

// Has a band's product fetch the even or the odd rows of `width` floats from `first` on.
INLINE void fetch_rows(product *p, const float *first, i64 stride, i64 parity, i64 width) {
  p->ahead = (const char *)(first + parity * stride), p->ahead_step = 4 * stride, p->ahead_jump = 4 * width * TILE_ROWS / BAND;
}

// Fills `rows` x `columns` of one result, from `row` and `column`. `columns_next` more will follow.
static void block(const products *m, const panel_routines *panels, float *scratch, i64 index, i64 row, i64 rows, i64 column,
                  i64 columns, i64 columns_next, i64 depth_step) {
  float *packed_b = scratch, *packed_a = scratch + BLOCK_FLOATS;
  const matrix out = member(m->inner, &m->out, index, row, column), addend = member(m->inner, &m->addend, index, row, column);
  const int packs_a = must_pack_a(m);

  // The next columns of a transposed `b`, as in a linear layer, lie in one piece: their fetching is spread evenly.
  const char *piece = (const char *)member(m->inner, &m->b, index, 0, column + columns).first;
  const int is_one_piece = m->b.row_stride == 1 && m->b.column_stride == m->depth;
  const i64 piece_step = least(32, ceil_div(4 * columns_next, ceil_div(rows, TILE_ROWS) * ceil_div(columns, PANEL)));

  for (i64 k = 0; k < m->depth; k += depth_step) {
    const i64 depth = least(depth_step, m->depth - k), is_last = k + depth == m->depth;
    for (i64 j = 0; j < columns; j += PANEL)
      panels->pack(packed_b + j * depth, PANEL, member(m->inner, &m->b, index, k, column + j), depth, least(PANEL, columns - j));
    const matrix next_b = member(m->inner, &m->b, index, is_last ? 0 : k + depth, is_last ? column + columns : column);
    i64 halves_to_fetch = next_b.column_stride == 1 ? 2 * ceil_div(is_last ? columns_next : columns, PANEL) : 0;

    for (i64 i = 0; i < rows; i += BAND) {
      const matrix a = member(m->inner, &m->a, index, row + i, k);
      product band = {.rows = least(BAND, rows - i), .depth = depth, .c_stride = out.row_stride};
      band.a = a.first, band.a_stride = a.row_stride, band.a_step = a.column_stride;
      if (packs_a) {
        panels->pack(packed_a, BAND, transposed(a), depth, band.rows);
        band.a = packed_a, band.a_stride = 1, band.a_step = BAND;
      }
      for (i64 j = 0; j < columns; j += PANEL) {
        product p = band;
        p.columns = least(PANEL, columns - j), p.b = packed_b + j * depth;
        p.c = (float *)out.first + i * out.row_stride + j;
        if (k > 0) p.addend = p.c, p.addend_stride = p.c_stride;
        else if (m->addend.first) p.addend = addend.first + i * addend.row_stride + j, p.addend_stride = addend.row_stride;

        if (packs_a && j < 2 * PANEL && i + BAND < rows) fetch_rows(&p, a.first + BAND, a.column_stride, j / PANEL, BAND);
        else if (halves_to_fetch && rows - i <= 2 * BAND) {
          halves_to_fetch--;
          fetch_rows(&p, next_b.first + halves_to_fetch / 2 * PANEL, next_b.row_stride, halves_to_fetch % 2, PANEL);
        } else if (is_one_piece) {
          p.ahead = piece, p.ahead_step = piece_step, p.ahead_jump = piece_step * depth;
          piece += p.ahead_jump * ceil_div(p.rows, TILE_ROWS);
        }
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
  const i64 parts = row_parts(m->rows, count * panels, threads), part_rows = round_up(ceil_div(m->rows, parts), TILE_ROWS);
  const i64 steps = ceil_div(m->depth, must_pack_a(m) ? PACKED_DEPTH : MAX_DEPTH);
  const i64 depth_step = round_up(ceil_div(m->depth, steps), LANES);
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
