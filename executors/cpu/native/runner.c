// Calls the kernels of a run one after the other.
//
// The table is fixed when the run is built. Each step is a kernel's address, its number of arguments, and then three
// words for each argument: two positions in this call's values and a constant, whose sum is the argument.
#include "abi.h"

int kernel(const word *values) {
  const word *step = values[1].p;
  for (int64_t left = values[2].i; left > 0; left--) {
    const int64_t count = step[1].i;
    const word *terms = step + 2;
    word arguments[count];
    for (int64_t i = 0; i < count; i++, terms += 3)
      arguments[i].i = values[terms[0].i].i + values[terms[1].i].i + terms[2].i;
    const int status = ((int (*)(const word *))step[0].p)(arguments);
    if (status) return status;
    step = terms;
  }
  return 0;
}
