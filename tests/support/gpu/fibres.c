// The scheduler behind shim.h: runs a grid one block at a time, switching threads at barriers and shuffles.

#include <stdlib.h>
#include <ucontext.h>

enum { MOST_THREADS = 1024, STACK = 1 << 16, WARP = 32 };
enum State { RUNNING, IN_WARP, IN_BLOCK, DONE };

struct { unsigned x, y; } threadIdx, blockIdx, gridDim;
int failed;

static ucontext_t scheduler, fibres[MOST_THREADS];
static enum State states[MOST_THREADS];
static char stacks[MOST_THREADS][STACK];
static void (*kernel)(void **), **arguments;

static void yield(enum State state) {
  states[threadIdx.x] = state;
  swapcontext(&fibres[threadIdx.x], &scheduler);
}

void __syncthreads(void) { yield(IN_BLOCK); }

unsigned long long exchange(unsigned long long bits, int gap) {
  static unsigned long long offered[MOST_THREADS];
  offered[threadIdx.x] = bits;
  yield(IN_WARP);
  bits = offered[threadIdx.x ^ gap];
  yield(IN_WARP);
  return bits;
}

static void enter(void) {
  kernel(arguments);
  states[threadIdx.x] = DONE;
}

// Each warp runs as far as it can before the next one starts. Threads that part ways at a barrier would hang a GPU.
static void run_block(unsigned threads) {
  for (unsigned t = 0; t < threads; t++) {
    getcontext(&fibres[t]);
    fibres[t].uc_stack = (stack_t){.ss_sp = stacks[t], .ss_size = STACK};
    fibres[t].uc_link = &scheduler;
    makecontext(&fibres[t], enter, 0);
  }
  do
    for (unsigned first = 0; first < threads; first += WARP) {
      do
        for (threadIdx.x = first; threadIdx.x < first + WARP; threadIdx.x++) {
          swapcontext(&scheduler, &fibres[threadIdx.x]);
          if (states[threadIdx.x] != states[first]) abort();
        }
      while (states[first] == IN_WARP);
      if (states[first] != states[0]) abort();
    }
  while (states[0] != DONE);
}

// Gives 1 if an assertion failed.
int launch(void (*entry)(void **), unsigned x, unsigned y, unsigned threads, void **pointers) {
  kernel = entry, arguments = pointers, gridDim.x = x, gridDim.y = y, failed = 0;
  for (blockIdx.y = 0; blockIdx.y < y; blockIdx.y++)
    for (blockIdx.x = 0; blockIdx.x < x; blockIdx.x++) run_block(threads);
  return failed;
}
