// How Python and runs call a kernel: `int kernel(const word *a)`, where a[0].i is the number of threads to use.
#pragma once
#include <stdint.h>

typedef union {
  void *p;
  int64_t i;
  double f;
} word;

// What a kernel returns when it fails. It returns 0 otherwise.
enum { INDEX_OUT_OF_RANGE = 1 };

// As the number of threads: every thread of a parallel region makes this call, and does its part. See `teams.py`.
#define IN_TEAM (-1)
#define WORTH_THREADS 16384  // multiplications

// The floats in one hardware vector. Every count divides the largest.
#define MOST_LANES 16
#if defined(__AVX512F__)
#define LANES MOST_LANES
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

// An option in CC, or a wrapper, can turn OpenMP off without an error.
#if defined(NEEDS_OPENMP) && !defined(_OPENMP)
#error "OpenMP is off"
#endif

// Declared here, because omp.h is slow to parse and some compilers lack it.
#if defined(_OPENMP) && defined(__clang__)
// The usual names would bind to torch's libgomp, which knows nothing of the threads that clang's libomp starts.
int32_t __kmpc_bound_thread_num(void *), __kmpc_bound_num_threads(void *);
#define omp_get_thread_num() __kmpc_bound_thread_num(0)
#define omp_get_num_threads() __kmpc_bound_num_threads(0)
#elif defined(_OPENMP)
int omp_get_thread_num(void);
int omp_get_num_threads(void);
#else
static inline int omp_get_thread_num(void) { return 0; }
static inline int omp_get_num_threads(void) { return 1; }
#endif

// Has each thread call `work`, for a kernel that a team can share. Its arguments start with the number of threads.
static inline int on_each_thread(void (*work)(const void *), const void *arguments, int64_t multiplications) {
  const int64_t threads = ((const word *)arguments)->i;
  if (threads == IN_TEAM) work(arguments);
  else
#pragma omp parallel num_threads(threads) if (multiplications > WORTH_THREADS)
    work(arguments);
  return 0;
}
