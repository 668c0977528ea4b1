// The CUDA driver, through which Triton and CuPy load and launch. kernels.py computes the kernels that it knows.

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstring>
#include <vector>

#include "device.h"

using namespace standin;

struct CUmod_st {
  int kernel;         // its number in kernels.py, or -1
  const char *sizes;  // a byte for each parameter, which holds its size
};

struct CUfunc_st {
  CUmod_st module;
  std::string name;
};

namespace {

void (*identify)(const void *cubin, CUmod_st *module);
void (*compute)(int kernel, unsigned x, unsigned y, unsigned z, unsigned threads, const uint64_t *arguments);
const auto CONTEXT = reinterpret_cast<CUcontext>(1);

}  // namespace

extern "C" {

void standin_delegate(decltype(identify) first, decltype(compute) second) { identify = first, compute = second; }
void standin_fault(const char *why) { fault(why); }

CUresult cuGetErrorString(CUresult status, const char **text) { return *text = explain(status), CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult, const char **name) { return *name = "CUDA_ERROR_FROM_THE_STAND_IN", CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { return *count = 1, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *device) { return *device = 0, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = CONTEXT, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice) { return cuCtxGetCurrent(context); }

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned *flags, int *is_active) {
  return *flags = 0, *is_active = 1, CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  return CUresult(cudaDeviceGetAttribute(value, cudaDeviceAttr(attribute), device));
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
  *static_cast<CUdeviceptr *>(value) = pointer;
  return is_on_device(reinterpret_cast<void *>(pointer)) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  if (memcmp(image, "\177ELF", 4)) return CUresult(refuse(CUDA_ERROR_INVALID_IMAGE, "device kernel image is invalid"));
  identify(image, *module = new CUmod_st{-1, ""});
  return CUDA_SUCCESS;
}

// torch.compile loads its kernels from files. They can be counted, but have no numbers.
CUresult cuModuleLoad(CUmodule *module, const char *) { return *module = new CUmod_st{-1, ""}, CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  return *function = new CUfunc_st{*module, name}, CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024
           : attribute == CU_FUNC_ATTRIBUTE_NUM_REGS            ? 32
                                                                : 0;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
                        unsigned block_z, unsigned, CUstream stream, void **pointers, void **) {
  auto [kernel, sizes] = function->module;
  Work work;
  if (kernel >= 0 && has_numbers) {
    std::vector<uint64_t> arguments(strlen(sizes));
    for (size_t at = 0; at < arguments.size(); at++) memcpy(&arguments[at], pointers[at], sizes[at]);
    work = [=] { compute(kernel, x, y, z, block_x * block_y * block_z, arguments.data()); };
  }
  return CUresult(launch(stream, function->name.c_str(), {x, y, z}, {block_x, block_y, block_z}, work));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *given, CUfunction function, void **pointers, void **extra) {
  return cuLaunchKernel(function, given->gridDimX, given->gridDimY, given->gridDimZ, given->blockDimX, given->blockDimY,
                        given->blockDimZ, given->sharedMemBytes, given->hStream, pointers, extra);
}

}  // extern "C"
