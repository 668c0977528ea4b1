// The CUDA runtime's device, memory and launches. Device memory is the host's, and torch's kernels run nothing.

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <unordered_map>

#include "device.h"

using namespace standin;

namespace {

constexpr size_t CAPACITY = size_t(80) << 30;
constexpr size_t SMALL = 2 << 20;  // no more than this is poisoned, nor moved while there are no numbers

struct Block {
  size_t bytes;
  cudaMemoryType type;
};

struct Configuration {
  dim3 grid, block;
  size_t shared;
  Stream stream;
};

auto &blocks = *new std::map<const char *, Block>;
auto &kernel_names = *new std::unordered_map<const void *, const char *>;
size_t bytes_in_use = 0;
thread_local Configuration configuration;  // between the halves of a `<<<...>>>`

cudaMemoryType type_of(const void *pointer) {
  Lock lock(mutex);
  auto address = static_cast<const char *>(pointer);
  auto after = blocks.upper_bound(address);
  if (after == blocks.begin()) return cudaMemoryTypeUnregistered;
  auto &[start, block] = *--after;
  return address < start + block.bytes ? block.type : cudaMemoryTypeUnregistered;
}

cudaError_t allocate(void **pointer, size_t bytes, cudaMemoryType type) {
  if (int status = refuse_in_capture("cudaMalloc")) return cudaError_t(status);
  Lock lock(mutex);
  bytes = std::max<size_t>(bytes, 1);
  *pointer = bytes > CAPACITY - bytes_in_use
                 ? MAP_FAILED
                 : mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*pointer == MAP_FAILED) return cudaError_t(refuse(cudaErrorMemoryAllocation, "out of memory"));
  if (has_numbers) memset(*pointer, 0xFF, std::min(bytes, SMALL));  // NaN, or -1
  blocks[static_cast<char *>(*pointer)] = {bytes, type};
  if (type == cudaMemoryTypeDevice) bytes_in_use += bytes;
  return cudaSuccess;
}

}  // namespace

bool standin::is_on_device(const void *pointer) { return type_of(pointer) == cudaMemoryTypeDevice; }

// Without `work`, the kernel's numbers are left to the ATen op that launched it.
int standin::launch(Stream stream, const char *name, Extent grid, Extent block, Work work) {
  size_t threads = size_t(block.x) * block.y * block.z;
  if (!grid.x || !grid.y || !grid.z || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535 || !threads ||
      threads > 1024 || block.z > 64)
    return refuse(cudaErrorInvalidConfiguration, std::string("invalid configuration argument for ") + name);
  if (has_numbers && !work) {
    if (!open_ops) return refuse(cudaErrorNotSupported, std::string("the stand-in has no numbers for ") + name);
    uncomputed++;
  }
  return submit(stream, {"kernel", name, 0, has_numbers ? std::move(work) : nullptr});
}

extern "C" {

const char *cudaGetErrorString(cudaError_t status) { return explain(status); }
const char *cudaGetErrorName(cudaError_t) { return "cudaErrorFromTheStandIn"; }
cudaError_t cudaRuntimeGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int *version) { return cudaRuntimeGetVersion(version); }
cudaError_t cudaGetDeviceCount(int *count) { return *count = 1, cudaSuccess; }
cudaError_t cudaGetDevice(int *device) { return *device = 0, cudaSuccess; }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *most) { return *least = 0, *most = -5, cudaSuccess; }

cudaError_t cudaSetDevice(int device) {
  return device ? cudaError_t(refuse(cudaErrorInvalidDevice, "invalid device ordinal")) : cudaSuccess;
}

// The figures are an H100's, so that torch and the executors choose as they would there.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp *device, int) {
  *device = {"Stand-in (not a GPU)"};
  device->major = 9;
  device->multiProcessorCount = 132;
  device->warpSize = 32;
  device->totalGlobalMem = CAPACITY;
  device->memoryBusWidth = 5120;
  device->l2CacheSize = 50 << 20;
  device->regsPerBlock = device->regsPerMultiprocessor = 1 << 16;
  device->sharedMemPerBlock = 48 << 10;
  device->sharedMemPerBlockOptin = 227 << 10;
  device->sharedMemPerMultiprocessor = 228 << 10;
  device->maxBlocksPerMultiProcessor = 32;
  device->maxThreadsPerMultiProcessor = 2048;
  device->maxThreadsPerBlock = device->maxThreadsDim[0] = device->maxThreadsDim[1] = 1024;
  device->maxThreadsDim[2] = 64;
  device->maxGridSize[0] = INT32_MAX;
  device->maxGridSize[1] = device->maxGridSize[2] = 65535;
  device->cooperativeLaunch = device->unifiedAddressing = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int) {
  cudaDeviceProp device;
  cudaGetDeviceProperties(&device, 0);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = device.major; break;
    case cudaDevAttrMultiProcessorCount: *value = device.multiProcessorCount; break;
    case cudaDevAttrWarpSize: *value = device.warpSize; break;
    case cudaDevAttrGlobalMemoryBusWidth: *value = device.memoryBusWidth; break;
    case cudaDevAttrClockRate: *value = 1980000; break;
    case cudaDevAttrMemoryClockRate: *value = 2619000; break;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: *value = device.regsPerBlock; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = device.sharedMemPerBlock; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = device.sharedMemPerBlockOptin; break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = device.sharedMemPerMultiprocessor; break;
    case cudaDevAttrMaxThreadsPerMultiProcessor: *value = device.maxThreadsPerMultiProcessor; break;
    case cudaDevAttrMaxThreadsPerBlock: *value = device.maxThreadsPerBlock; break;
    case cudaDevAttrMaxGridDimX: *value = device.maxGridSize[0]; break;
    default: *value = 0;
  }
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult *result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void **pointer, size_t bytes) { return allocate(pointer, bytes, cudaMemoryTypeDevice); }

cudaError_t cudaHostAlloc(void **pointer, size_t bytes, unsigned) {
  return allocate(pointer, bytes, cudaMemoryTypeHost);
}

cudaError_t cudaFree(void *pointer) {
  if (!pointer) return cudaSuccess;
  if (int status = refuse_in_capture("cudaFree")) return cudaError_t(status);
  if (int status = synchronize_device()) return cudaError_t(status);
  Lock lock(mutex);
  Block block = blocks.extract(static_cast<char *>(pointer)).mapped();
  if (block.type == cudaMemoryTypeDevice) bytes_in_use -= block.bytes;
  // The addresses are never given out again, so a graph that still uses them crashes.
  mmap(pointer, block.bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void *pointer) { return cudaFree(pointer); }

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  return *free = CAPACITY - bytes_in_use, *total = CAPACITY, cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *pointer) {
  *attributes = {type_of(pointer), 0, const_cast<void *>(pointer), const_cast<void *>(pointer)};
  return cudaSuccess;
}

// As in CUDA, pageable memory is read or written before the call returns, and pinned memory in stream order.
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind, Stream stream) {
  Step step{"copy", !is_on_device(to) ? "to host" : is_on_device(from) ? "on device" : "to device", bytes};
  if (!has_numbers && bytes == 1 && is_on_device(from) && !is_on_device(to)) {
    step.work = [=] { memset(to, true, 1); };  // or a branch would follow whatever that memory last held
  } else if (has_numbers || bytes <= SMALL) {
    step.work = [=] { memmove(to, from, bytes); };
    if (type_of(from) == cudaMemoryTypeUnregistered && !is_capturing(stream))
      step.work = [=, copy = std::string(static_cast<const char *>(from), bytes)] { memcpy(to, copy.data(), bytes); };
  }
  int status = submit(stream, std::move(step));
  return cudaError_t(status || type_of(to) != cudaMemoryTypeUnregistered ? status : synchronize(stream));
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, Stream stream) {
  Work fill = [=] { memset(to, value, bytes); };
  return cudaError_t(submit(stream, {"fill", "", bytes, has_numbers || bytes <= SMALL ? fill : nullptr}));
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, cudaMemcpyKind kind) {
  cudaError_t status = cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return status ? status : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemset(void *to, int value, size_t bytes) { return cudaMemsetAsync(to, value, bytes, nullptr); }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = 90;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *count, const void *, int, size_t, unsigned) {
  return *count = 2, cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **, size_t, Stream stream) {
  const char *name;
  {
    Lock lock(mutex);
    auto known = kernel_names.find(function);
    name = known == kernel_names.end() ? "an unregistered kernel" : known->second;
  }
  if (strstr(name, "spin_kernel")) return stall(stream), cudaSuccess;
  return cudaError_t(launch(stream, name, {grid.x, grid.y, grid.z}, {block.x, block.y, block.z}));
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *given, const void *function, void **arguments) {
  return cudaLaunchKernel(function, given->gridDim, given->blockDim, arguments, 0, given->stream);
}

// The code that nvcc writes calls the rest.

void **__cudaRegisterFatBinary(void *) {
  static void *handle;
  return &handle;
}

void __cudaRegisterFunction(void **, const void *function, const char *name) {
  Lock lock(mutex);
  kernel_names[function] = name;
}

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, Stream stream) {
  return configuration = {grid, block, shared, stream}, cudaSuccess;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, Stream *stream) {
  *grid = configuration.grid, *block = configuration.block;
  *shared = configuration.shared, *stream = configuration.stream;
  return cudaSuccess;
}

int __cudaGetKernel(const void **kernel, const void *function) { return *kernel = function, cudaSuccess; }

int __cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared, Stream stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

}  // extern "C"
