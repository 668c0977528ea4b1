// out = a b + addend, for batches of matrices of any strides. Sums are float32, and so is all that is packed.
//
// Each thread packs its own block of b into panels that stay in its L2 cache, so threads never wait for each other.
// No sum is split between threads, so the result is the same for any number of them.
#include "batches.h"

typedef struct {
  i64 threads;
  products products;  // without `out.first`, the sums stay in scratch memory until `finish` takes them
  block_function read_a, read_b, finish;
  i64 b_bytes;  // of an element at `b.first`, which with a reader is optional, and only fetched ahead
  const panel_routines *panels;
  float *scratch;
  i64 scratch_floats;  // of each thread: SCRATCH_FLOATS, and then room for sums
  i64 few_rows;        // optional: where the call lies, as for a block function, that serves at most `few` rows
  i64 few;
} arguments;

#define BLOCK_FLOATS (LANES == 16 ? 131072 : 65536)  // half of the L2 cache, or all of a small one
#define MAX_DEPTH (LANES == 16 ? 768 : 384)
#define PACKED_DEPTH 256  // where `a` is copied too, a wider block pays for that better than a deeper one
#define BAND 96           // rows of `a` that meet all the panels of a block before the next ones are read
#define STRIP 16          // lines that a reader gives at once, to be packed
#define MOST_COLUMNS 512  // of a block
#define MOST_ROWS 768     // of a block whose sums are in scratch memory
#define BAND_FLOATS ((PACKED_DEPTH + 16) * BAND)
#define SCRATCH_FLOATS 169472  // on any processor
_Static_assert(BLOCK_FLOATS + BAND_FLOATS + STRIP * 768 <= SCRATCH_FLOATS, "all must fit");

// A block of one result.
typedef struct {
  i64 index, row, rows, column, columns;
  i64 columns_next;  // how many more will follow
} block;

// Long steps through a transposed `a` would evict each other from the cache.
INLINE int is_transposed(const batch_of_matrices *a) { return a->row_stride == 1 && a->column_stride > 16; }
INLINE int copies_a(const arguments *call) { return call->read_a || is_transposed(&call->products.a); }

// A part of an operand as float32: where it lies, or else in `buffer`.
static matrix fetch(const products *m, const batch_of_matrices *x, const block_function *reader, float *buffer,
                    i64 index, i64 row, i64 rows, i64 column, i64 columns) {
  if (!*reader) return member(m->inner, x, index, row, column);
  const i64 start = offset_in(m->inner, x, index, row, column);
  return read_matrix(reader, buffer, start, x->row_stride, x->column_stride, rows, columns);
}

// Packs `depth` rows of `b` from `k` on into panels that lie `apart`. It goes through `b` in the order of its memory.
static void pack_b(const arguments *call, const block *o, i64 k, i64 depth, float *to, i64 apart, float *buffer) {
  const products *m = &call->products;
  if (m->b.row_stride == 1) {
    for (i64 j = 0; j < o->columns; j += LANES) {
      const i64 columns = least(LANES, o->columns - j);
      const matrix strip = fetch(m, &m->b, &call->read_b, buffer, o->index, k, depth, o->column + j, columns);
      call->panels->pack(to + j / PANEL * apart + j % PANEL, PANEL, strip, depth, columns);
    }
    return;
  }
  for (i64 i = 0; i < depth; i += STRIP) {
    const i64 rows = least(STRIP, depth - i);
    matrix strip = fetch(m, &m->b, &call->read_b, buffer, o->index, k + i, rows, o->column, o->columns);
    for (i64 j = 0; j < o->columns; j += PANEL, strip.first += PANEL * strip.column_stride)
      call->panels->pack(to + j / PANEL * apart + i * PANEL, PANEL, strip, rows, least(PANEL, o->columns - j));
  }
}

// Copies `depth` columns of a transposed `a` into tiles.
static void pack_tiles(float *to, const i64 *row_offsets, matrix a, i64 rows, i64 depth, i64 tile_floats) {
  for (i64 k = 0; k < depth; k++, a.first += a.column_stride, to += TILE_ROWS) {
    i64 i = 0;
    for (i64 line = 0; line < rows; line += 16) __builtin_prefetch(a.first + 8 * a.column_stride + line, 0, 2);
    // Eight floats move at once. The next step overwrites the two that are too many.
    for (float *tile = to; i + 8 <= rows; i += TILE_ROWS, tile += tile_floats) __builtin_memcpy(tile, a.first + i, 32);
    for (; i < rows; i++) to[row_offsets[i]] = a.first[i];
  }
}

// Has the product read a band of `a` from `row` and `k` on: where it lies if it can, and else from a copy in `to`.
static void place_a(const arguments *call, product *p, i64 index, i64 row, i64 k, float *to, i64 *row_offsets) {
  const products *m = &call->products;
  if (!is_transposed(&m->a)) {
    const matrix a = fetch(m, &m->a, &call->read_a, to, index, row, p->rows, k, p->depth);
    p->a = a.first, p->a_stride = a.row_stride, p->a_step = a.column_stride;
    return;
  }
  const i64 tile_floats = p->depth * TILE_ROWS + 2;
  for (i64 i = 0; i < p->rows; i++) row_offsets[i] = i / TILE_ROWS * tile_floats + i % TILE_ROWS;
  p->a = to, p->a_step = TILE_ROWS, p->row_offsets = row_offsets;
  for (i64 done = 0, step = call->read_a ? STRIP : p->depth; done < p->depth; done += step) {
    const i64 depth = least(step, p->depth - done);
    const matrix a = fetch(m, &m->a, &call->read_a, to + BAND_FLOATS, index, row, p->rows, k + done, depth);
    pack_tiles(to + done * TILE_ROWS, row_offsets, a, p->rows, depth, tile_floats);
  }
}

static void fill(const arguments *call, const block *o, float *scratch, i64 depth_step) {
  const products *m = &call->products;
  const i64 start = offset_in(m->inner, &m->out, o->index, o->row, o->column);
  const matrix addend = member(m->inner, &m->addend, o->index, o->row, o->column);
  float *sums = m->out.first ? (float *)m->out.first + start : scratch + SCRATCH_FLOATS, *band = scratch + BLOCK_FLOATS;
  const i64 stride = m->out.first ? m->out.row_stride : round_up(o->columns, LANES);
  const i64 band_stride = m->out.first || depth_step < m->depth ? stride : 0;  // one band may serve for all
  i64 row_offsets[BAND];

  // The next columns of a transposed `b`, as in a linear layer, lie in one piece, which is fetched meanwhile.
  const int is_one_piece = m->b.first && m->b.row_stride == 1 && m->b.column_stride == m->depth;
  const char *ahead =
      (const char *)m->b.first + call->b_bytes * offset_in(m->inner, &m->b, o->index, 0, o->column + o->columns);
  const i64 tiles = ceil_div(o->rows, TILE_ROWS) * ceil_div(o->columns, PANEL);
  const i64 ahead_step = is_one_piece ? least(32, ceil_div(call->b_bytes * o->columns_next, tiles)) : 0;

  for (i64 k = 0; k < m->depth; k += depth_step) {
    const i64 depth = least(depth_step, m->depth - k);
    pack_b(call, o, k, depth, scratch, depth * PANEL, band + BAND_FLOATS);
    for (i64 i = 0; i < o->rows; i += BAND) {
      product p = {.rows = least(BAND, o->rows - i),
                   .depth = depth,
                   .c_stride = stride,
                   .ahead_step = ahead_step,
                   .ahead_jump = ahead_step * depth};
      place_a(call, &p, o->index, o->row + i, k, band, row_offsets);
      for (i64 j = 0; j < o->columns; j += PANEL) {
        p.columns = least(PANEL, o->columns - j), p.b = scratch + j * depth, p.c = sums + i * band_stride + j;
        if (k > 0) p.addend = p.c, p.addend_stride = p.c_stride;
        else if (m->addend.first)
          p.addend = addend.first + i * addend.row_stride + j, p.addend_stride = addend.row_stride;
        p.ahead = ahead_step ? ahead : 0, ahead += p.ahead_jump * ceil_div(p.rows, TILE_ROWS);
        call->panels->multiply(&p);
      }
      if (call->finish && k + depth == m->depth)
        run_block(&call->finish, sums + i * band_stride, stride, start + i * m->out.row_stride, m->out.row_stride,
                  p.rows, o->columns);
    }
  }
}

int kernel(const arguments *call) {
  const products *m = &call->products;
  if (m->rows == 0) return 0;
  if (call->few_rows && m->rows <= call->few) {
    const word *other = (const word *)&call->few_rows + call->few_rows;
    return ((int (*)(const word *))other->p)(other + 1);
  }
  const i64 count = m->outer * m->inner, panels = ceil_div(m->columns, PANEL);
  const i64 threads = least(call->threads, 1 + count * m->rows * m->columns * m->depth / 131072);
  const i64 steps = ceil_div(m->depth, copies_a(call) ? PACKED_DEPTH : MAX_DEPTH);
  const i64 depth_step = round_up(ceil_div(m->depth, steps), LANES);
  // Unless `a` is copied once for each block, a smaller block is better: it leaves room for the next one.
  const i64 block_panels = least(BLOCK_FLOATS / (copies_a(call) ? 1 : 2) / depth_step, MOST_COLUMNS) / PANEL;
  i64 parts = row_parts(m->rows, count * panels, threads, copies_a(call) ? 0.5f : 0.1f, block_panels);
  if (!m->out.first && steps > 1) parts *= ceil_div(m->rows, parts * MOST_ROWS);
  const i64 part_rows = round_up(ceil_div(m->rows, parts), TILE_ROWS);

#pragma omp parallel num_threads(call->threads) if (threads > 1)
  {
    const range mine = my_share(count * parts * panels);
    float *scratch = call->scratch + omp_get_thread_num() * call->scratch_floats;
    for (i64 task = mine.begin, taken; task < mine.end; task += taken) {
      const i64 panel = task % panels, row = task / panels % parts * part_rows;
      const i64 left = least(mine.end - task, panels - panel);
      taken = ceil_div(left, ceil_div(left, block_panels));
      const block o = {task / panels / parts,
                       row,
                       least(part_rows, m->rows - row),
                       panel * PANEL,
                       least(taken * PANEL, m->columns - panel * PANEL),
                       least(taken, left - taken) * PANEL};
      if (row < m->rows) fill(call, &o, scratch, depth_step);
    }
  }
  return 0;
}
