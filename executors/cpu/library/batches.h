// The arguments that the kernels for out = a b + addend share.
#pragma once
#include "panels.h"

typedef struct {
  const float *first;
  i64 outer_stride, inner_stride, row_stride, column_stride;
} batch_of_matrices;

typedef struct {
  i64 outer, inner, rows, columns, depth;
  batch_of_matrices a, b, addend, out;  // `addend` is optional. It and `out` lie row after row, but see few_rows.c
} products;

// Where an element of one matrix of a batch lies, in elements from the first.
INLINE i64 offset_in(i64 inner, const batch_of_matrices *batch, i64 index, i64 row, i64 column) {
  const i64 outer = index < inner ? 0 : index / inner;
  const i64 offset = outer * batch->outer_stride + (index - outer * inner) * batch->inner_stride;
  return offset + row * batch->row_stride + column * batch->column_stride;
}

// One matrix of a float32 batch, from `row` and `column` on.
INLINE matrix member(i64 inner, const batch_of_matrices *batch, i64 index, i64 row, i64 column) {
  return (matrix){batch->first + offset_in(inner, batch, index, row, column), batch->row_stride, batch->column_stride};
}

// A part of one matrix as float32: where it lies, or if the batch has a reader, in `buffer`.
static inline matrix fetch(i64 inner, const batch_of_matrices *batch, const block_function *reader, float *buffer,
                           i64 index, i64 row, i64 rows, i64 column, i64 columns) {
  if (!*reader) return member(inner, batch, index, row, column);
  const i64 start = offset_in(inner, batch, index, row, column);
  return read_matrix(reader, buffer, start, batch->row_stride, batch->column_stride, rows, columns);
}
