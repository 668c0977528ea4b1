// A matrix product for each group of rows, as in a mixture of experts, or for each stretch of the sum.
//
// Only the data says how large a group is. So each is handed to the call of matmul.c or few_rows.c that suits it.
#include "batches.h"

// How the arguments of both those kernels begin.
typedef struct {
  i64 threads;
  products products;
  block_function functions[3];  // the readers of `a` and `b`, and the epilogue
} product_call;

typedef struct {
  i64 threads;
  i64 few_rows, few, many_rows;  // where the two calls lie, as for a block function. The first serves `few` rows
  const i32 *ends;
  i64 groups, ends_stride, length, cuts_sum;
  i64 a_stride, b_stride, out_stride;  // from one group to the next, or along the axis that is cut
  char *out;
  i64 element_bytes;
} arguments;

// A block function that stands for another, on elements that lie further on.
typedef struct {
  void *function;
  const word *original;
  i64 offset;
} shift;

static int shifted(const shift *s, float *block, i64 stride, i64 start, i64 step, i64 rows, i64 columns) {
  return ((block_code *)s->original->p)(s->original, block, stride, start + s->offset, step, rows, columns);
}

// Makes a call with `count` rows or terms, on `a`, `b` and `out` from the given elements on.
static void multiply(const arguments *m, const i64 *place, i64 count, const i64 offsets[3]) {
  word *words = (word *)place + *place;
  product_call *call = (product_call *)(words + 1);
  const product_call before = *call;
  batch_of_matrices *operands[3] = {&call->products.a, &call->products.b, &call->products.out};
  shift shifts[3];
  call->threads = m->threads;
  *(m->cuts_sum ? &call->products.depth : &call->products.rows) = count;
  for (int at = 0; at < 3; at++) {
    block_function *function = call->functions + at;
    if (at < 2 || !*function)  // in front of an epilogue, `out` is scratch memory
      operands[at]->first = (const float *)((const char *)operands[at]->first + offsets[at] * m->element_bytes);
    if (!*function) continue;
    shifts[at] = (shift){(void *)shifted, (const word *)function + *function, offsets[at]};
    *function = ((intptr_t)(shifts + at) - (intptr_t)function) / (intptr_t)sizeof(word);
  }
  ((int (*)(const product_call *))words->p)(call);
  *call = before;
}

// Torch cuts the groups as Python does slices.
static i64 clamped(i64 place, i64 length) { return place < 0 ? most(place + length, 0) : least(place, length); }

int kernel(const arguments *m) {
  const i64 out_bytes = m->out_stride * m->element_bytes;
  i64 reached = 0;
  for (i64 group = 0, begin = 0, end; group < m->groups; group++, begin = end) {
    end = clamped(m->ends[group * m->ends_stride], m->length);
    const i64 count = end - begin, *place = m->few_rows && count <= m->few ? &m->few_rows : &m->many_rows;
    const i64 offsets[3] = {begin * m->a_stride, (m->cuts_sum ? begin : group) * m->b_stride,
                            (m->cuts_sum ? group : begin) * m->out_stride};
    if (count > 0) multiply(m, place, count, offsets);
    else if (m->cuts_sum) __builtin_memset(m->out + group * out_bytes, 0, out_bytes);
    reached = most(reached, end);
  }
  // Torch leaves the rows of no group unwritten. Here that would show what the memory last held.
  if (!m->cuts_sum) __builtin_memset(m->out + reached * out_bytes, 0, (m->length - reached) * out_bytes);
  return 0;
}
