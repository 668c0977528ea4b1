// out = a b + addend, for batches of matrices of any strides. Sums are float32, and so is all that is packed.
//
// Each thread packs its own blocks of b into panels that stay in its L2 cache, so threads never wait for each other.
// No sum is split between threads, so the result is the same for any number of them.
#include "batches.h"
#include "kept.h"
#include "shares.h"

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
  float *packed;  // optional: where a frozen `b` stays between calls, panel after panel, behind a header
} arguments;

#define BLOCK_FLOATS (LANES == 16 ? 131072 : 65536)  // half of the L2 cache, or all of a small one
#define STRIP 16                                     // lines that a reader gives at once, to be packed
#define MOST_COLUMNS 512                             // of a block
#define MOST_ROWS 768                                // of a block whose sums are in scratch memory
#define TASK_WORK 131072                             // multiplications that are worth a thread
#define TALLEST_BAND 96
#define BAND_FLOATS 26112
#define SCRATCH_FLOATS 169472  // a block, a band and a strip, on any processor

// How the work is cut up, so that it stays in the caches.
typedef struct {
  i64 block_floats, depth;  // of the part of `b` that is packed at once
  i64 band;                 // rows of `a` that meet all the panels of a block before the next ones are read
  float row_cost;           // see `row_parts`
} blocking;

// A deep block reads `b` in long pieces and adds to each sum seldom, and leaves room in the cache for the next block.
// A wide one pays better for copying `a` once for each block, and reads longer pieces of a `b` that lies in rows.
static const blocking IN_PLACE = {BLOCK_FLOATS * 3 / 4, LANES == 16 ? 768 : 1536, 24, 0.1f};
static const blocking WIDENED = {BLOCK_FLOATS, LANES == 16 ? 512 : 768, 24, 0.3f};
static const blocking LONG_ROWS = {BLOCK_FLOATS, 256, 24, 0.3f};
static const blocking TRANSPOSED = {BLOCK_FLOATS, 256, TALLEST_BAND, 0.5f};

// A block of one result.
typedef struct {
  i64 index, row, rows, column, columns;
  i64 columns_next;  // how many more will follow
} block;

// Long steps through a transposed `a` would evict each other from the cache.
INLINE int is_transposed(const batch_of_matrices *a) { return a->row_stride == 1 && a->column_stride > 16; }

// Packs `depth` rows of `b` from `k` on into panels that lie `apart`. It goes through `b` in the order of its memory.
static void pack_b(const arguments *call, const block *o, i64 k, i64 depth, float *to, i64 apart, float *buffer) {
  const products *m = &call->products;
  if (m->b.row_stride == 1) {
    for (i64 j = 0; j < o->columns; j += LANES) {
      const i64 columns = least(LANES, o->columns - j);
      const matrix strip = fetch(m->inner, &m->b, &call->read_b, buffer, o->index, k, depth, o->column + j, columns);
      call->panels->pack(to + j / PANEL * apart + j % PANEL, PANEL, strip, depth, columns);
    }
    return;
  }
  for (i64 i = 0; i < depth; i += STRIP) {
    const i64 rows = least(STRIP, depth - i);
    matrix strip = fetch(m->inner, &m->b, &call->read_b, buffer, o->index, k + i, rows, o->column, o->columns);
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
    const matrix a = fetch(m->inner, &m->a, &call->read_a, to, index, row, p->rows, k, p->depth);
    p->a = a.first, p->a_stride = a.row_stride, p->a_step = a.column_stride;
    return;
  }
  const i64 tile_floats = p->depth * TILE_ROWS + 2;
  for (i64 i = 0; i < p->rows; i++) row_offsets[i] = i / TILE_ROWS * tile_floats + i % TILE_ROWS;
  p->a = to, p->a_step = TILE_ROWS, p->row_offsets = row_offsets;
  for (i64 done = 0, step = call->read_a ? STRIP : p->depth; done < p->depth; done += step) {
    const i64 depth = least(step, p->depth - done);
    const matrix a = fetch(m->inner, &m->a, &call->read_a, to + BAND_FLOATS, index, row, p->rows, k + done, depth);
    pack_tiles(to + done * TILE_ROWS, row_offsets, a, p->rows, depth, tile_floats);
  }
}

// What the next block will read of `b`, if that lies in one piece, as in a linear layer. Gives its bytes for each k.
static i64 next_piece(const arguments *call, const block *o, const char **start) {
  const products *m = &call->products;
  const i64 column = o->column + o->columns;
  if (call->packed) {
    *start = (const char *)(call->packed + HEADER + column * m->depth);
    return 4 * o->columns_next;
  }
  if (!m->b.first || m->b.row_stride != 1 || m->b.column_stride != m->depth) return 0;
  *start = (const char *)m->b.first + call->b_bytes * offset_in(m->inner, &m->b, o->index, 0, column);
  return call->b_bytes * o->columns_next;
}

// Computes some `rows` of a block. With `is_packed`, scratch memory holds its panels already.
static void fill(const arguments *call, const block *o, range rows, const blocking *cut, float *scratch,
                 int is_packed) {
  const products *m = &call->products;
  const i64 start = offset_in(m->inner, &m->out, o->index, o->row, o->column);
  const matrix addend = member(m->inner, &m->addend, o->index, o->row, o->column);
  float *sums = m->out.first ? (float *)m->out.first + start : scratch + SCRATCH_FLOATS, *band = scratch + BLOCK_FLOATS;
  const i64 stride = m->out.first ? m->out.row_stride : round_up(o->columns, LANES);
  const i64 band_stride = m->out.first || cut->depth < m->depth ? stride : 0;  // one band may serve for all
  i64 row_offsets[TALLEST_BAND];
  const char *ahead = 0;
  const i64 across = ceil_div(o->columns, PANEL);
  const i64 ahead_step = least(32, ceil_div(next_piece(call, o, &ahead), ceil_div(o->rows, TILE_ROWS) * across));
  ahead += rows.begin / TILE_ROWS * across * ahead_step * m->depth;

  for (i64 k = 0; k < m->depth; k += cut->depth) {
    const i64 depth = least(cut->depth, m->depth - k), apart = (call->packed ? m->depth : depth) * PANEL;
    const float *panels = call->packed ? call->packed + HEADER + o->column * m->depth + k * PANEL : scratch;
    if (!call->packed && !is_packed) pack_b(call, o, k, depth, scratch, apart, band + BAND_FLOATS);
    for (i64 i = rows.begin; i < rows.end; i += cut->band) {
      product p = {.rows = least(cut->band, rows.end - i),
                   .depth = depth,
                   .c_stride = stride,
                   .ahead_step = ahead_step,
                   .ahead_jump = ahead_step * depth};
      place_a(call, &p, o->index, o->row + i, k, band, row_offsets);
      for (i64 j = 0; j < o->columns; j += PANEL) {
        p.columns = least(PANEL, o->columns - j), p.b = panels + j / PANEL * apart, p.c = sums + i * band_stride + j;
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

static void pack_once(const arguments *call) {
  const products *m = &call->products;
  if (held_in(call->packed) == PACKED) return;
#pragma omp parallel for num_threads(call->threads)
  for (i64 column = 0; column < m->columns; column += PANEL) {
    const block o = {.column = column, .columns = least(PANEL, m->columns - column)};
    pack_b(call, &o, 0, m->depth, call->packed + HEADER + column * m->depth, 0, 0);
  }
  mark(call->packed, PACKED);
}

// The work in pieces: each matrix has `parts` of its rows, each part has `blocks` of columns, and each block `pieces`.
typedef struct {
  blocking cut;
  i64 parts, part_rows, blocks, pieces, piece_rows;
} division;

static division divide(const arguments *call, i64 threads) {
  const products *m = &call->products;
  const int waits_for_b = !call->packed && m->b.row_stride > MOST_COLUMNS && m->rows < 200;
  blocking cut = is_transposed(&m->a) ? TRANSPOSED : waits_for_b ? LONG_ROWS : call->read_a ? WIDENED : IN_PLACE;
  cut.depth = round_up(ceil_div(m->depth, ceil_div(m->depth, cut.depth)), LANES);
  const i64 count = m->outer * m->inner, panels = ceil_div(m->columns, PANEL);
  const i64 block_panels = least(cut.block_floats / cut.depth, MOST_COLUMNS) / PANEL;
  i64 parts = row_parts(m->rows, count * panels, threads, cut.row_cost, block_panels);
  // With short sums the time goes into storing them, and threads that share a row fetch each other's lines.
  if (m->depth <= 96 && count == 1 && m->rows >= 48 * threads) parts = threads;
  if (!m->out.first && cut.depth < m->depth) parts *= ceil_div(m->rows, parts * MOST_ROWS);
  const i64 part_rows = round_up(ceil_div(m->rows, parts), TILE_ROWS);
  i64 blocks = ceil_div(panels, block_panels);
  while (count * parts * blocks % threads && count * parts * blocks < 8 * threads && blocks < panels) blocks++;
  // A block that isn't packed whole would have to be packed again for each piece.
  const i64 piece_rows = cut.depth < m->depth && !call->packed ? part_rows : m->depth < 256 ? 192 : most(cut.band, 48);
  return (division){cut, parts, part_rows, blocks, ceil_div(part_rows, piece_rows), piece_rows};
}

static block block_at(const products *m, const division *d, i64 number) {
  const i64 part = number / d->blocks, at = number % d->blocks, row = part % d->parts * d->part_rows;
  const i64 panels = ceil_div(m->columns, PANEL), first = at * panels / d->blocks * PANEL;
  const i64 end = least((at + 1) * panels / d->blocks * PANEL, m->columns);
  const i64 next_end = least((at + 2) * panels / d->blocks * PANEL, m->columns);
  return (block){part / d->parts, row, least(d->part_rows, m->rows - row), first, end - first, next_end - end};
}

int kernel(const arguments *call) {
  const products *m = &call->products;
  if (m->rows == 0) return 0;
  if (call->few_rows && m->rows <= call->few) {
    word *other = (word *)&call->few_rows + call->few_rows;
    other[1].i = call->threads;
    return ((int (*)(const word *))other->p)(other + 1);
  }
  if (call->packed) pack_once(call);
  const i64 work = m->outer * m->inner * m->rows * m->columns * m->depth;
  const i64 threads = work < TASK_WORK ? 1 : call->threads;
  const division d = divide(call, least(threads, 1 + work / TASK_WORK));
  const i64 pieces = m->outer * m->inner * d.parts * d.blocks * d.pieces;
  const i64 together = ceil_div(pieces, least(1 + 4 * work / TASK_WORK, MOST_TASKS));  // pieces in a task
  share shares[threads];
  deal(shares, threads, ceil_div(pieces, together));

#pragma omp parallel num_threads(call->threads) if (threads > 1)
  {
    const i64 me = omp_get_thread_num();
    float *scratch = call->scratch + me * call->scratch_floats;
    for (i64 task, held = -1; (task = next_task(shares, threads, me)) >= 0;)
      for (i64 piece = task * together; piece < least((task + 1) * together, pieces); piece++) {
        const i64 number = piece / d.pieces, row = piece % d.pieces * d.piece_rows;
        const block o = block_at(m, &d, number);
        if (row >= o.rows) continue;
        fill(call, &o, (range){row, least(row + d.piece_rows, o.rows)}, &d.cut, scratch, number == held);
        held = number;
      }
  }
  return 0;
}
