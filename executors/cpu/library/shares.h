// Sharing out tasks by work stealing, since cores differ in speed, and a busy machine holds some of them up.
//
// Each thread starts with an equal run of tasks and takes them in order. Then it takes half of what another has left.
#pragma once
#include "lanes.h"

#define MOST_TASKS INT32_MAX

// The tasks that a thread has left, as one word, in a cache line of its own.
typedef union __attribute__((aligned(64))) {
  struct {
    i32 begin, end;
  };
  i64 both;
} share;

static inline void deal(share *shares, i64 threads, i64 tasks) {
  for (i64 t = 0; t < threads; t++) shares[t].begin = tasks * t / threads, shares[t].end = tasks * (t + 1) / threads;
}

// The next task of the thread `me`, or -1 once all are taken.
static inline i64 next_task(share *shares, i64 threads, i64 me) {
  for (i64 turn = 0, other = me; turn < threads; turn++, other = other + 1 < threads ? other + 1 : 0) {
    share seen = {.both = __atomic_load_n(&shares[other].both, __ATOMIC_RELAXED)};
    while (seen.begin < seen.end) {
      const i32 task = other == me ? seen.begin : seen.begin + (seen.end - seen.begin) / 2;
      const share left = {{other == me ? task + 1 : seen.begin, other == me ? seen.end : task}};
      i64 *place = &shares[other].both;
      if (!__atomic_compare_exchange_n(place, &seen.both, left.both, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) continue;
      if (other != me) __atomic_store_n(&shares[me].both, (share){{task + 1, seen.end}}.both, __ATOMIC_RELAXED);
      return task;
    }
  }
  return -1;
}
