// A libcuda that runs nothing, and writes down the last launch. Triton and CuPy then make their real calls.

#include <string.h>

typedef unsigned long long word;
word launched[6];  // the function, the grid, the threads and the stream
word arguments[16];  // the first `count` of them
int count;

typedef struct { unsigned grid[3], block[3], shared; word stream; } Config;

int cuLaunchKernel(word function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned ty, unsigned tz,
                   unsigned shared, word stream, void **pointers, void **extra) {
  word seen[] = {function, x, y, z, threads * ty * tz, stream};
  memcpy(launched, seen, sizeof seen);
  for (int k = 0; k < count; k++) memcpy(&arguments[k], pointers[k], sizeof(word));
  return 0;
}

int cuLaunchKernelEx(const Config *c, word function, void **pointers, void **extra) {
  return cuLaunchKernel(function, c->grid[0], c->grid[1], c->grid[2], c->block[0], c->block[1], c->block[2], c->shared,
                        c->stream, pointers, extra);
}

// 200 is CUDA_ERROR_INVALID_IMAGE.
int cuModuleLoadData(word *module, const char *image) { return *module = 1, memcmp(image, "\177ELF", 4) ? 200 : 0; }
int cuModuleGetFunction(word *function, word module, const char *name) { return *function = strlen(name), 0; }
int cuCtxGetCurrent(word *context) { return *context = 1, 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { return *value = 48 << 10, 0; }
int cuFuncGetAttribute(int *value, int attribute, word function) { return *value = attribute ? 0 : 1024, 0; }
int cuCtxSetCurrent(word context) { return 0; }
int cuModuleUnload(word module) { return 0; }
