// Runs one kernel as a program. Standard input has the count of arguments, then for each its size in bytes and its
// bytes, or -1 and a word. Standard output gets the kernel's status, then each buffer. A buffer is exactly as large as
// its tensor, so that AddressSanitizer sees any access outside it.
#include <stdio.h>
#include <stdlib.h>

#include "abi.h"

int kernel(const word *a);

int main(void) {
  int64_t count, sizes[256];
  word a[256];
  if (!fread(&count, 8, 1, stdin)) return 1;
  for (int k = 0; k < count; k++) {
    if (!fread(&sizes[k], 8, 1, stdin)) return 1;
    if (sizes[k] >= 0 && posix_memalign(&a[k].p, 64, sizes[k])) return 1;
    if (sizes[k] && !fread(sizes[k] < 0 ? &a[k] : a[k].p, sizes[k] < 0 ? 8 : sizes[k], 1, stdin)) return 1;
  }
  const int64_t status = kernel(a);
  fwrite(&status, 8, 1, stdout);
  for (int k = 0; k < count; k++) {
    if (sizes[k] < 0) continue;
    fwrite(a[k].p, 1, sizes[k], stdout);
    free(a[k].p);
  }
}
