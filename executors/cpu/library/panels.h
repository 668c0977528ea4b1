// The routines of panels.c, which is built once and handed to each library kernel as a table.
//
// A panel is a matrix of at most PANEL columns, stored in rows of PANEL floats. Every product in the library multiplies
// a matrix of any strides, whose elements are broadcast, by a panel, whose rows are loaded as vectors.
#pragma once
#include "blocks.h"

// A tile of the result stays in registers: 24 of 32, or 12 of 16.
#define TILE_ROWS 6
#define MOST_TILE_VECTORS 4
#if LANES == 16 || defined(__aarch64__)
#define TILE_VECTORS MOST_TILE_VECTORS
#else
#define TILE_VECTORS 2
#endif
#define PANEL (TILE_VECTORS * LANES)

// c = a b + addend
typedef struct {
  i64 rows, columns, depth;
  const float *a;  // a[row * a_stride + k * a_step]
  i64 a_stride, a_step;
  const float *b;  // a panel
  float *c;
  i64 c_stride;
  const float *addend;  // optional; it may be c, or one row with a stride of 0
  i64 addend_stride;

  // Optional, for convolution: where in `a` each row starts, and where each stretch of `depth` does in a row and in b.
  const i64 *row_offsets, *stretch_offsets, *panel_offsets;
  i64 stretches;

  // Optional: memory that is needed next, fetched under cover of the arithmetic. In bytes, per k and per tile.
  // Only every other k fetches, so a step of more than 32 leaves gaps.
  const char *ahead;
  i64 ahead_step, ahead_jump;
} product;

typedef struct {
  void (*multiply)(const product *);
  // Copies into rows of `to_stride`, and fills each row with zeros up to a whole vector.
  void (*pack)(float *to, i64 to_stride, matrix from, i64 rows, i64 columns);
  // to[row * to_stride + column] = from[column * from_stride + row], and nothing else is touched.
  void (*transpose)(float *to, i64 to_stride, const float *from, i64 from_stride, i64 rows, i64 columns);
} panel_routines;

// How many parts to cut the rows into, so that the busiest thread has least to do. In rows times panels, packing a
// panel costs about 24, and fetching a row, which is done once for each `block` of panels, costs `row_cost`.
static inline i64 row_parts(i64 rows, i64 panels, i64 threads, float row_cost, i64 block) {
  i64 best = 1;
  float best_cost = INF;
  for (i64 parts = 1; parts <= threads; parts++) {
    const i64 each = ceil_div(parts * panels, threads), part = round_up(ceil_div(rows, parts), TILE_ROWS);
    const float cost = each * (part + 24) + ceil_div(each, block) * part * row_cost;
    if (cost < best_cost) best = parts, best_cost = cost;
  }
  return best;
}
