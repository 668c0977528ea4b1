// Answers what nvFuser asks about the device with an H100's figures, so that it can schedule and compile.

#include <cuda_runtime_api.h>

static cudaDeviceProp *h100() {
  static cudaDeviceProp device = {"H100"};
  device.major = 9;
  device.multiProcessorCount = 132;
  device.warpSize = 32;
  device.totalGlobalMem = 80ul << 30;
  device.memoryBusWidth = 5120;
  device.l2CacheSize = 50 << 20;
  device.regsPerBlock = device.regsPerMultiprocessor = 1 << 16;
  device.sharedMemPerBlock = 48 << 10;
  device.sharedMemPerBlockOptin = 227 << 10;
  device.sharedMemPerMultiprocessor = 228 << 10;
  device.reservedSharedMemPerBlock = 1 << 10;
  device.maxBlocksPerMultiProcessor = 32;
  device.maxThreadsPerMultiProcessor = 2048;
  device.maxThreadsPerBlock = device.maxThreadsDim[0] = device.maxThreadsDim[1] = 1024;
  device.maxThreadsDim[2] = 64;
  device.maxGridSize[0] = 0x7fffffff;
  device.maxGridSize[1] = device.maxGridSize[2] = 0xffff;
  return &device;
}

using Device = signed char;

namespace at::cuda {
cudaDeviceProp *getDeviceProperties(Device) { return h100(); }
cudaDeviceProp *getCurrentDeviceProperties() { return h100(); }
int warp_size() { return h100()->warpSize; }
namespace jit { void initializeCudaContext() {} }
}

namespace c10::cuda {
Device device_count() { return 1; }
Device current_device() { return 0; }
Device ExchangeDevice(Device) { return 0; }
Device MaybeSetDevice(Device) { return 0; }
cudaError_t GetDevice(Device *device) { return *device = 0, cudaSuccess; }
cudaError_t SetDevice(Device, bool) { return cudaSuccess; }
void c10_cuda_check_implementation(int, const char *, const char *, unsigned, bool) {}

}
