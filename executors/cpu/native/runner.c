// Calls the kernels of a run one after the other. `teams.py` says which of them share one parallel region.
//
// The table is fixed when the run is built. Each argument of a step is three words: two positions in this call's
// values and a constant, whose sum is the argument. A step with no kernel ends the table.
#include "abi.h"

// The bits of a role. A step that has none runs outside any team.
enum { BY_LEADER = 1, BY_ALL = 2, AFTER_BARRIER = 4 };

#define SPINS 4096  // some tens of microseconds

typedef struct {
  int (*kernel)(const word *);
  int64_t role;
  int64_t excess;  // the position of a value. In a call where that is above 0, the step has no role
  int64_t count;
  int64_t terms[][3];
} step;

// Each field has a cache line of its own.
typedef struct {
  _Alignas(128) int64_t arrivals;
  _Alignas(128) int status;
} team;

int sched_yield(void);

static const step *next(const step *s) { return (const step *)(s->terms + s->count); }

static int64_t role(const step *s, const word *values) { return values[s->excess].i > 0 ? 0 : s->role; }

static void evaluate(const step *s, const word *values, word *arguments) {
  for (int64_t i = 0; i < s->count; i++)
    arguments[i].i = values[s->terms[i][0]].i + values[s->terms[i][1]].i + s->terms[i][2];
}

// After a long wait the missing thread may be one that has no core, so this one offers its own.
static void wait_for(team *shared, int64_t arrivals) {
  __atomic_add_fetch(&shared->arrivals, 1, __ATOMIC_ACQ_REL);
  for (int64_t spins = 0; __atomic_load_n(&shared->arrivals, __ATOMIC_ACQUIRE) < arrivals; spins++) {
    if (spins >= SPINS) sched_yield();
#if defined(__x86_64__)
    __asm__ volatile("pause");
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
  }
}

// One thread's way through a team's steps. Only the leader's can fail, and the rest are then passed over.
static void take_part(const step *s, const word *values, team *shared) {
  const int64_t is_leader = omp_get_thread_num() == 0, size = omp_get_num_threads();
  for (int64_t arrivals = 0; role(s, values); s = next(s)) {
    const int is_mine = is_leader || s->role & BY_ALL;
    word arguments[s->count];
    if (is_mine) evaluate(s, values, arguments);
    if (s->role & AFTER_BARRIER) wait_for(shared, arrivals += size);
    if (!is_mine || shared->status) continue;
    if (s->role & BY_ALL) arguments[0].i = IN_TEAM;
    const int status = s->kernel(arguments);
    if (status) shared->status = status;
  }
}

int kernel(const word *values) {
  for (const step *s = values[1].p; s->kernel;) {
    int status;
    if (role(s, values) & BY_ALL) {
      team shared = {0};
#pragma omp parallel num_threads(values[2].i)
      take_part(s, values, &shared);
      status = shared.status;
      while (role(s, values)) s = next(s);
    } else {
      word arguments[s->count];
      evaluate(s, values, arguments);
      status = s->kernel(arguments), s = next(s);
    }
    if (status) return status;
  }
  return 0;
}
