// libcudart, through which TensorFlow's own kernels and Horovod reach the driver.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstring>

#include "machine.h"

#define RUNTIME EXPORTED cudaError_t

namespace {

// The two libraries number their errors alike.
cudaError_t from(CUresult result) { return static_cast<cudaError_t>(result); }

// What `kernel<<<grid, block, shared_bytes, stream>>>` leaves for the launch that follows.
struct Launch {
  dim3 grid, block;
  size_t shared_bytes;
  void* stream;
};
thread_local Launch next_launch;

}  // namespace

// Devices

RUNTIME cudaRuntimeGetVersion(int* version) { return from(cuDriverGetVersion(version)); }
RUNTIME cudaDriverGetVersion(int* version) { return from(cuDriverGetVersion(version)); }
EXPORTED const char* cudaGetErrorName(cudaError_t) { return "simulated error"; }
EXPORTED const char* cudaGetErrorString(cudaError_t) { return "simulated error"; }
RUNTIME cudaGetDeviceCount(int* count) { return from(cuDeviceGetCount(count)); }
RUNTIME cudaGetDevice(int* device) { return from(cuCtxGetDevice(device)); }
RUNTIME cudaSetDevice(int device) {
  machine::current_device() = device;
  return cudaSuccess;
}
RUNTIME cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = machine::attribute(which);
  return cudaSuccess;
}
RUNTIME cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return from(cuCtxGetStreamPriorityRange(least, greatest));
}
RUNTIME cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  using machine::attribute;
  const machine::Card& card = machine::card();
  *properties = {};
  std::strcpy(properties->name, card.name);
  properties->major = card.major;
  properties->minor = card.minor;
  properties->multiProcessorCount = card.multiprocessors;
  properties->clockRate = card.clock_khz;
  properties->memoryClockRate = card.memory_clock_khz;
  properties->memoryBusWidth = card.memory_bus_bits;
  properties->l2CacheSize = card.l2_bytes;
  properties->sharedMemPerMultiprocessor = card.shared_bytes_per_multiprocessor;
  properties->totalGlobalMem = machine::total_bytes();
  properties->warpSize = attribute(cudaDevAttrWarpSize);
  properties->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  properties->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  properties->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  properties->regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
  properties->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
  for (int axis = 0; axis < 3; axis++) {
    properties->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
    properties->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
  }
  return cudaSuccess;
}

// Kernels

EXPORTED void** __cudaRegisterFatBinary(void* binary) { return new void*(binary); }
EXPORTED unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
  next_launch = {grid, block, shared_bytes, stream};
  return 0;
}
RUNTIME __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
  *grid = next_launch.grid;
  *block = next_launch.block;
  *shared_bytes = next_launch.shared_bytes;
  *stream = next_launch.stream;
  return cudaSuccess;
}
RUNTIME cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  machine::launch(stream);
  return cudaSuccess;
}
RUNTIME cudaGetFuncBySymbol(cudaFunction_t* function, const void* symbol) {
  *function = (cudaFunction_t)symbol;
  return cudaSuccess;
}
RUNTIME cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  cuFuncGetAttribute(&attributes->maxThreadsPerBlock, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, nullptr);
  cuFuncGetAttribute(&attributes->numRegs, CU_FUNC_ATTRIBUTE_NUM_REGS, nullptr);
  attributes->ptxVersion = 10 * machine::card().major;
  attributes->binaryVersion = attributes->ptxVersion;
  return cudaSuccess;
}
RUNTIME cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  return from(cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, nullptr, 0, 0));
}
RUNTIME cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, nullptr, 0, 0);
}

// Copies, streams and events

RUNTIME cudaMemsetAsync(void* address, int, size_t bytes, cudaStream_t stream) {
  return from(cuMemsetD8Async((CUdeviceptr)address, 0, bytes, stream));
}
RUNTIME cudaMemcpyAsync(void* to, const void* source, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  if (kind == cudaMemcpyHostToDevice) return from(cuMemcpyHtoDAsync((CUdeviceptr)to, source, bytes, stream));
  if (kind == cudaMemcpyDeviceToHost) return from(cuMemcpyDtoHAsync(to, (CUdeviceptr)source, bytes, stream));
  return from(cuMemcpyDtoDAsync((CUdeviceptr)to, (CUdeviceptr)source, bytes, stream));
}
RUNTIME cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return from(cuStreamCreate(stream, 0)); }
RUNTIME cudaStreamSynchronize(cudaStream_t stream) { return from(cuStreamSynchronize(stream)); }
RUNTIME cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return from(cuStreamWaitEvent(stream, event, 0));
}
RUNTIME cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return from(cuStreamIsCapturing(stream, (CUstreamCaptureStatus*)status));
}
RUNTIME cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return from(cuEventCreate(event, 0)); }
RUNTIME cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return from(cuEventRecord(event, stream)); }
RUNTIME cudaEventQuery(cudaEvent_t event) { return from(cuEventQuery(event)); }
RUNTIME cudaEventSynchronize(cudaEvent_t event) { return from(cuEventSynchronize(event)); }
