// The register-tiled product and the packing that all library kernels share.
#include "panels.h"

// Adds the product of one column of `a` and one row of `b` to a tile.
INLINE void accumulate(vec sums[][TILE_VECTORS], const float *a[], i64 at, const float *b, const int height,
                       const int width) {
  vec row[TILE_VECTORS];
  UNROLLED for (int v = 0; v < width; v++) {
    row[v] = load(b + v * LANES);
    if (v * LANES % 32 == 0) __builtin_prefetch(b + 4 * PANEL + v * LANES);  // lines come in pairs
  }
  UNROLLED for (int r = 0; r < height; r++) UNROLLED for (int v = 0; v < width; v++) sums[r][v] += a[r][at] * row[v];
}

// One tile, whose extent in registers is known at compile time.
INLINE void tile(const product *p, i64 first, i64 rows, const char *ahead, const int height, const int width) {
  const float *a[TILE_ROWS];
  vec sums[TILE_ROWS][TILE_VECTORS];
  UNROLLED for (int r = 0; r < height; r++) {
    const i64 row = first + least(r, rows - 1);
    a[r] = p->a + (p->row_offsets ? p->row_offsets[row] : row * p->a_stride);
    UNROLLED for (int v = 0; v < width; v++) {
      sums[r][v] = (vec){0};
      if (v * LANES % 16 == 0) __builtin_prefetch(p->c + (first + r) * p->c_stride + v * LANES, 1);
    }
  }

  const float *b = p->b;
  const i64 a_step = p->a_step, ahead_step = 2 * p->ahead_step;
  i64 stretch = 0;
  do {
    i64 at = p->stretches ? p->stretch_offsets[stretch] : 0;
    if (p->panel_offsets) b = p->b + p->panel_offsets[stretch];
    const float *end = b + p->depth * PANEL;
    // Only the full tile is unrolled: it does nearly all the work, and each copy takes time to compile.
    if (height == TILE_ROWS && width == TILE_VECTORS)
      for (const float *last = end - 4 * PANEL; b <= last; b += 4 * PANEL)
        UNROLLED for (int k = 0; k < 4; k++, at += a_step) {
          if (k % 2) __builtin_prefetch(ahead, 0, 2), ahead += ahead_step;
          accumulate(sums, a, at, b + k * PANEL, height, width);
        }
    for (; b < end; b += PANEL, at += a_step) accumulate(sums, a, at, b, height, width);
  } while (++stretch < p->stretches);

  const i64 c_stride = p->c_stride, addend_stride = p->addend_stride;
  float *c = p->c + first * c_stride;
  if (p->addend) {
    const float *addend = p->addend + first * addend_stride;
    UNROLLED for (int r = 0; r < height; r++) {
      UNROLLED for (int v = 0; v < width; v++) sums[r][v] += load(addend + r * addend_stride + v * LANES);
    }
  }
  UNROLLED for (int r = 0; r < height; r++) {
    UNROLLED for (int v = 0; v < width; v++) store(c + r * c_stride + v * LANES, sums[r][v]);
  }
}

typedef void tile_function(const product *, i64 first, i64 rows, const char *ahead);

#define TILE(height, width)                                                                       \
  static void tile_##height##_##width(const product *p, i64 first, i64 rows, const char *ahead) { \
    tile(p, first, rows, ahead, height, width);                                                   \
  }
#define TILES(width) TILE(2, width) TILE(4, width) TILE(6, width)
#define TILE_NAMES(width) {tile_2_##width, tile_4_##width, tile_6_##width}

TILES(1)
TILES(2)
#if TILE_VECTORS == 4
TILES(3)
TILES(4)
static tile_function *const tiles[][3] = {TILE_NAMES(1), TILE_NAMES(2), TILE_NAMES(3), TILE_NAMES(4)};
#else
static tile_function *const tiles[][3] = {TILE_NAMES(1), TILE_NAMES(2)};
#endif

// A tile that overhangs the result is computed on the stack.
static void ragged_tile(tile_function *compute, const product *p, i64 first, i64 rows, const char *ahead) {
  float whole[TILE_ROWS * PANEL] __attribute__((aligned(64)));
  product inner = *p;
  inner.c = whole, inner.c_stride = PANEL, inner.addend = 0;
  if (p->row_offsets) inner.row_offsets += first;
  else inner.a += first * p->a_stride;
  compute(&inner, 0, rows, ahead);
  for (i64 r = 0; r < rows; r++)
    for (i64 j = 0; j < p->columns; j += LANES) {
      vec sum = load(whole + r * PANEL + j);
      if (p->addend) sum += load_some(p->addend + (first + r) * p->addend_stride + j, p->columns - j);
      store_some(p->c + (first + r) * p->c_stride + j, sum, p->columns - j);
    }
}

static void multiply(const product *p) {
  tile_function *const *by_height = tiles[(p->columns - 1) / LANES];
  const char *ahead = p->ahead ? p->ahead : (const char *)p;
  for (i64 first = 0, rows; first < p->rows; first += rows, ahead += p->ahead_jump) {
    // Two rows can't hide the latency of a multiplication, so eight are split evenly.
    rows = p->rows - first == 8 ? 4 : least(TILE_ROWS, p->rows - first);
    tile_function *compute = by_height[(rows - 1) / 2];
    if (rows % 2 || p->columns % LANES) ragged_tile(compute, p, first, rows, ahead);
    else compute(p, first, rows, ahead);
  }
}

static __attribute__((noinline)) void transpose_square(float *to, i64 to_stride, const float *from, i64 from_stride) {
  vec square[LANES];
  UNROLLED for (int i = 0; i < LANES; i++) square[i] = load(from + i * from_stride);
  transpose(square);
  UNROLLED for (int i = 0; i < LANES; i++) store(to + i * to_stride, square[i]);
}

// With `padded`, each row of the result is filled with zeros up to a whole vector.
static void transpose_squares(float *to, i64 to_stride, const float *from, i64 from_stride, i64 rows, i64 columns,
                              int padded) {
  for (i64 j = 0; j < columns; j += LANES)
    for (i64 i = 0; i < rows; i += LANES) {
      float *corner = to + i * to_stride + j;
      const float *source = from + j * from_stride + i;
      if (i + LANES <= rows && j + LANES <= columns) {
        transpose_square(corner, to_stride, source, from_stride);
        continue;
      }
      float square[LANES * LANES] __attribute__((aligned(64)));
      for (int r = 0; r < LANES; r++)
        store(square + r * LANES, j + r < columns ? load_some(source + r * from_stride, rows - i) : (vec){0});
      transpose_square(square, LANES, square, LANES);
      for (int r = 0; r < least(LANES, rows - i); r++)
        store_some(corner + r * to_stride, load(square + r * LANES), padded ? LANES : columns - j);
    }
}

static void transpose_exactly(float *to, i64 to_stride, const float *from, i64 from_stride, i64 rows, i64 columns) {
  transpose_squares(to, to_stride, from, from_stride, rows, columns, 0);
}

static void pack(float *to, i64 to_stride, matrix from, i64 rows, i64 columns) {
  if (from.row_stride == 1 && from.column_stride != 1)
    return transpose_squares(to, to_stride, from.first, from.column_stride, rows, columns, 1);
  for (i64 i = 0; i < rows; i++, to += to_stride) {
    const float *row = from.first + i * from.row_stride;
    if (from.column_stride == 1)
      for (i64 j = 0; j < columns; j += LANES) {
        __builtin_prefetch(row + 4 * from.row_stride + j);
        store(to + j, load_some(row + j, columns - j));
      }
    else
      for (i64 j = 0; j < round_up(columns, LANES); j++) to[j] = j < columns ? row[j * from.column_stride] : 0;
  }
}

const panel_routines kernel = {multiply, pack, transpose_exactly};
