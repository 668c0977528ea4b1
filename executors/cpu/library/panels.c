// The register-tiled product and the packing that all library kernels share.
#include "panels.h"
#include "storage.h"

// Built for pairs, each element of `a` and `b` is two terms of the sum. Packing only moves their bits.
#if defined(BFLOAT16_PAIRS)
typedef i32 number __attribute__((aligned(2)));
INLINE vec plus(vec x, vec y) { return x + y; }
INLINE vec plus_product(vec sum, number x, vec y) {
#if defined(AVX512) && defined(__AVX512BF16__)
  __asm__("vdpbf16ps %1, %2, %0" : "+v"(sum) : "v"(splat_i32(x)), "v"(y));
  return sum;
#else
  const vu32 xs = (vu32)splat_i32(x), ys = (vu32)y;
  return sum + (vec)(xs & 0xffff0000) * (vec)(ys & 0xffff0000) + (vec)(xs << 16) * (vec)(ys << 16);
#endif
}
#elif defined(INT8_PAIRS)  // which are widened to int16. Each element of `c` is an int32
typedef i32 number;
INLINE vec plus(vec x, vec y) { return (vec)((vi32)x + (vi32)y); }
INLINE vec plus_product(vec sum, number x, vec y) {
#if defined(AVX2) || defined(AVX512)
  vec dots;
  __asm__("vpmaddwd %2, %3, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(dots) : "v"(splat_i32(x)), "v"(y));
  return sum;
#else
  return plus(sum, (vec)((i16)x * fit_i16((vi32)y) + (x >> 16) * ((vi32)y >> 16)));
#endif
}
#else
typedef float number;
INLINE vec plus(vec x, vec y) { return x + y; }
INLINE vec plus_product(vec sum, number x, vec y) { return sum + x * y; }
#endif

// These spell out each row `r` and vector `v`. A loop would be unrolled too late for gcc to keep a tile in registers.
#define AT(name, number, limit, ...) \
  if (number < limit) {              \
    enum { name = number };          \
    __VA_ARGS__;                     \
  }
#define EACH_ROW(...)                                                                       \
  AT(r, 0, height, __VA_ARGS__) AT(r, 1, height, __VA_ARGS__) AT(r, 2, height, __VA_ARGS__) \
  AT(r, 3, height, __VA_ARGS__) AT(r, 4, height, __VA_ARGS__) AT(r, 5, height, __VA_ARGS__)
#define FIRST_VECTORS(...) AT(v, 0, width, __VA_ARGS__) AT(v, 1, width, __VA_ARGS__)
#if TILE_VECTORS == 2
#define EACH_VECTOR FIRST_VECTORS
#else
#define EACH_VECTOR(...) FIRST_VECTORS(__VA_ARGS__) AT(v, 2, width, __VA_ARGS__) AT(v, 3, width, __VA_ARGS__)
#endif

// Adds the product of one column of `a` and one row of `b` to the tile. Lines of the cache come in pairs.
#define ACCUMULATE()                                                                    \
  {                                                                                     \
    vec row[TILE_VECTORS];                                                              \
    EACH_VECTOR(row[v] = kept_in_register(load(b + v * LANES)))                         \
    EACH_VECTOR(if (v * LANES % 32 == 0) __builtin_prefetch(b + 4 * PANEL + v * LANES)) \
    EACH_ROW(const number x = ((const number *)a[r])[at];                               \
             EACH_VECTOR(sums[r][v] = plus_product(sums[r][v], x, row[v])))             \
    b += PANEL, at += a_step;                                                           \
  }

// The tiles of the rows from `first` to `end`. Their extent in registers is known at compile time, and
// may take in one row too many, which repeats the last and isn't stored.
INLINE void tiles_of(const product *p, i64 first, i64 end, const char *next, const int height, const int width) {
  for (; first < end; first += height, next += p->ahead_jump) {
    const i64 last = end - first - 1, c_stride = p->c_stride;
    const float *a[TILE_ROWS];
    if (p->row_offsets) {
      EACH_ROW(a[r] = p->a + p->row_offsets[first + (r % 2 ? least(r, last) : r)])
    } else {
      EACH_ROW(a[r] = p->a + (first + (r % 2 ? least(r, last) : r)) * p->a_stride)
    }
    vec sums[TILE_ROWS][TILE_VECTORS];
    float *c = p->c + first * c_stride;
    EACH_ROW(EACH_VECTOR(sums[r][v] = (vec){0};
                         if (v * LANES % 16 == 0) __builtin_prefetch(c + r * c_stride + v * LANES, 1)))

    const float *b = p->b;
    const char *ahead = next;
    const i64 a_step = p->a_step, ahead_step = p->ahead_step;
    i64 stretch = 0;
    do {
      i64 at = p->stretches ? p->stretch_offsets[stretch] : 0;
      if (p->panel_offsets) b = p->b + p->panel_offsets[stretch];
      const float *stop = b + p->depth * PANEL;
      // Only the full tile is unrolled: it does nearly all the work, and each copy takes time to compile.
      if (height == TILE_ROWS && width == TILE_VECTORS)
        for (const float *near = stop - PANEL; b < near; ahead += 2 * ahead_step) {
          __builtin_prefetch(ahead, 0, 2);
          ACCUMULATE()
          ACCUMULATE()
        }
      for (; b < stop; ahead += ahead_step) {
        __builtin_prefetch(ahead, 0, 2);
        ACCUMULATE()
      }
    } while (++stretch < p->stretches);

    c = p->c + first * c_stride;
    if (p->addend) {
      const i64 stride = p->addend_stride;
      const float *addend = p->addend + first * stride;
      EACH_ROW(if (r % 2 == 0 || r <= last) {
        EACH_VECTOR(sums[r][v] = plus(sums[r][v], load(addend + r * stride + v * LANES)))
      })
    }
    EACH_ROW(if (r % 2 == 0 || r <= last) { EACH_VECTOR(store(c + v * LANES, sums[r][v])) } c += c_stride)
  }
}

typedef void tiles_function(const product *, i64 first, i64 end, const char *ahead);

#define TILE(height, width)                                                                       \
  static void tiles_##height##_##width(const product *p, i64 first, i64 end, const char *ahead) { \
    tiles_of(p, first, end, ahead, height, width);                                                \
  }
#define TILES(width) TILE(2, width) TILE(4, width) TILE(6, width)
#define TILE_NAMES(width) {tiles_2_##width, tiles_4_##width, tiles_6_##width}

TILES(1)
TILES(2)
#if TILE_VECTORS == 4
TILES(3)
TILES(4)
static tiles_function *const tiles[][3] = {TILE_NAMES(1), TILE_NAMES(2), TILE_NAMES(3), TILE_NAMES(4)};
#else
static tiles_function *const tiles[][3] = {TILE_NAMES(1), TILE_NAMES(2)};
#endif

// For columns that fill whole vectors. Two rows can't hide the latency of a multiplication, so a last eight are halved.
static void multiply_vectors(const product *p) {
  tiles_function *const *by_height = tiles[(p->columns - 1) / LANES];
  const char *ahead = p->ahead ? p->ahead : (const char *)p;
  const i64 over = (p->rows + 1) / 2 * 2 % TILE_ROWS, short_rows = over == 2 && p->rows > TILE_ROWS ? 8 : over;
  const i64 split = short_rows ? (p->rows + 1) / 2 * 2 - short_rows : p->rows;
  if (split) by_height[2](p, 0, split, ahead);
  if (short_rows) by_height[short_rows > 2](p, split, p->rows, ahead + split / TILE_ROWS * p->ahead_jump);
}

#define RAGGED_ROWS 24

// Rows that end inside a vector are computed on the stack.
static void multiply(const product *p) {
  if (p->columns % LANES == 0) return multiply_vectors(p);
  float whole[RAGGED_ROWS * PANEL] __attribute__((aligned(64)));
  product part = *p;
  part.c = whole, part.c_stride = PANEL, part.addend = 0;
  for (i64 first = 0; first < p->rows; first += RAGGED_ROWS) {
    part.rows = least(RAGGED_ROWS, p->rows - first);
    if (p->row_offsets) part.row_offsets = p->row_offsets + first;
    else part.a = p->a + first * p->a_stride;
    multiply_vectors(&part);
    for (i64 r = 0; r < part.rows; r++)
      for (i64 j = 0; j < p->columns; j += LANES) {
        vec sum = load(whole + r * PANEL + j);
        if (p->addend) sum = plus(sum, load_some(p->addend + (first + r) * p->addend_stride + j, p->columns - j));
        store_some(p->c + (first + r) * p->c_stride + j, sum, p->columns - j);
      }
  }
}

// LANES lines of `from`, each `length` long, which is a whole number of vectors, become as many columns of `to`.
static __attribute__((noinline)) void transpose_strip(float *to, i64 to_stride, const float *from, i64 from_stride,
                                                      i64 length) {
  for (const float *end = from + length; from < end; from += LANES, to += LANES * to_stride) {
    vec square[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) square[i] = load(from + i * from_stride);
    transpose(square);
    UNROLLED for (int i = 0; i < LANES; i++) store(to + i * to_stride, square[i]);
  }
}

// With `padded`, each row of the result is filled with zeros up to a whole vector.
static void transpose_squares(float *to, i64 to_stride, const float *from, i64 from_stride, i64 rows, i64 columns,
                              int padded) {
  for (i64 j = 0; j < columns; j += LANES, to += LANES, from += LANES * from_stride) {
    const i64 whole = j + LANES <= columns ? rows & -LANES : 0;
    transpose_strip(to, to_stride, from, from_stride, whole);
    for (i64 i = whole; i < rows; i += LANES) {
      float square[LANES * LANES] __attribute__((aligned(64)));
      for (int r = 0; r < LANES; r++)
        store(square + r * LANES, j + r < columns ? load_some(from + r * from_stride + i, rows - i) : (vec){0});
      transpose_strip(square, LANES, square, LANES, LANES);
      for (int r = 0; r < least(LANES, rows - i); r++)
        store_some(to + (i + r) * to_stride, load(square + r * LANES), padded ? LANES : columns - j);
    }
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
        __builtin_prefetch(row + 8 * from.row_stride + j);
        store(to + j, load_some(row + j, columns - j));
      }
    else
      for (i64 j = 0; j < columns; j += LANES)
        store(to + j, read_f32(row + j * from.column_stride, from.column_stride, least(LANES, columns - j)));
  }
}

const panel_routines kernel = {multiply, pack, transpose_exactly};
