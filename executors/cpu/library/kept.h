// Memory in which a kernel keeps a frozen weight between calls. It starts with a header, which says what it holds.
//
// Several calls may fill it at once, since they all store the same numbers.
#pragma once
#include "lanes.h"

#define HEADER 16  // floats
enum { NOTHING_YET, PACKED, UNSUITED };
INLINE int held_in(const float *kept) {
  return kept ? __atomic_load_n((const int *)kept, __ATOMIC_ACQUIRE) : NOTHING_YET;
}
INLINE void mark(float *kept, int held) { __atomic_store_n((int *)kept, held, __ATOMIC_RELEASE); }
