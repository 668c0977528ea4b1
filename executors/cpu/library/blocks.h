// How a kernel calls a block function: generated code that goes between a tensor and a block of float32 numbers.
//
// A reader fills the block with an operand's values, whatever its dtype, and whatever cast or scale is fused in front.
// An epilogue takes a block of finished sums, applies the ops that are fused behind, and stores their results.
#pragma once
#include "lanes.h"

// How many words further on the function's address stands, followed by its own arguments. It is 0 if there is no
// function. So it is valid only where it lies, among a kernel's arguments, and not in a copy.
typedef i64 block_function;
typedef int block_code(const word *, float *, i64, i64, i64, i64, i64);

// Row r of the block stands for `columns` elements of the tensor's memory, from the element `start + r * step` on.
INLINE void run_block(const block_function *function, float *block, i64 stride, i64 start, i64 step, i64 rows,
                      i64 columns) {
  const word *words = (const word *)function + *function;
  ((block_code *)words->p)(words, block, stride, start, step, rows, columns);
}

// A matrix of any strides.
typedef struct {
  const float *first;
  i64 row_stride, column_stride;
} matrix;

INLINE matrix transposed(matrix x) { return (matrix){x.first, x.column_stride, x.row_stride}; }

// Reads the matrix that starts at the element `start` into `buffer`, in the order in which it lies in memory. Each of
// its lines is padded to whole vectors there.
static inline matrix read_matrix(const block_function *reader, float *buffer, i64 start, i64 row_stride,
                                 i64 column_stride, i64 rows, i64 columns) {
  if (row_stride == 1 && column_stride != 1) {
    run_block(reader, buffer, round_up(rows, LANES), start, column_stride, columns, rows);
    return (matrix){buffer, 1, round_up(rows, LANES)};
  }
  const i64 stride = round_up(columns, LANES);
  if (column_stride == 1) run_block(reader, buffer, stride, start, row_stride, rows, columns);
  else
    for (i64 i = 0; i < rows; i++)
      run_block(reader, buffer + i * stride, 1, start + i * row_stride, column_stride, columns, 1);
  return (matrix){buffer, stride, 1};
}
