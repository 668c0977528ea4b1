// All that a generated kernel needs: vectors, their storage and functions, and the sharing of work among threads.
#pragma once
#include "functions.h"
#include "storage.h"

#define APART __attribute__((noinline))  // one copy builds sooner than two

// Does the tasks [first, last), which make up the chunk of that number. Gives 0, or an error code.
typedef int work_function(const word *a, i64 first, i64 last, i64 chunk, int thread);

INLINE i64 pieces(i64 size, i64 piece) { return (size + piece - 1) / piece; }

// Each thread takes a run of whole chunks. No chunk's result depends on who computes it.
INLINE int share(work_function work, const word *a, i64 tasks, i64 chunk_size, int threads) {
  if (tasks <= 0) return 0;
  const i64 chunks = pieces(tasks, chunk_size);
  int error = 0;
  if (threads <= 1 || chunks == 1) {
    for (i64 c = 0; c < chunks; c++) error |= work(a, c * chunk_size, least(tasks, (c + 1) * chunk_size), c, 0);
    return error;
  }
  int shared_error = 0;
#pragma omp parallel num_threads(threads)
  {
    const int thread = omp_get_thread_num(), team = omp_get_num_threads();
    for (i64 c = chunks * thread / team; c < chunks * (thread + 1) / team; c++) {
      const int found = work(a, c * chunk_size, least(tasks, (c + 1) * chunk_size), c, thread);
      if (found) __atomic_store_n(&shared_error, found, __ATOMIC_RELAXED);
    }
  }
  return shared_error;
}

// `limit` as a lane number, for the lanes that stand for `start` and on: -1 if it is before them, LANES if after.
INLINE vi32 as_lane(i64 limit, i64 start) {
  return splat_i32(limit < start ? -1 : limit >= start + LANES ? LANES : (i32)(limit - start));
}

// A float32 sum moves into a float64 total after this many terms in each lane, so its error doesn't grow with length.
#define SUM_RUN 32
#define FLUSH_f32(total, sum) (total += CONVERT(sum, vf64), sum = (vf32){0})
#define FLUSH_f64(total, sum) (total += sum, sum = (vf64){0})
