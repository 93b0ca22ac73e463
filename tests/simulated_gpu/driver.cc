// libcuda. A function that is not here counts its calls and succeeds; build.py writes those.
#include <cuda.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>

#include "machine.h"

#define DRIVER EXPORTED CUresult

using machine::Graph;
using machine::Mark;
using machine::Memory;

namespace {

constexpr size_t kFirstContext = 4096;  // a context's handle is this plus the number of its card
thread_local CUcontext current_context = nullptr;

// Stores a result, and succeeds.
template <typename Result, typename Value>
CUresult give(Result* result, Value value) {
  if (result) *result = (Result)value;
  return CUDA_SUCCESS;
}

Mark& mark_of(CUevent event) { return *reinterpret_cast<Mark*>(event); }
Graph& graph_of(void* handle) { return *static_cast<Graph*>(handle); }

CUresult add_node(CUgraphNode* node, CUgraph graph, long kernels) {
  graph_of(graph).kernels += kernels;
  return give(node, new Graph{kernels});
}

}  // namespace

// Devices and contexts

DRIVER cuDriverGetVersion(int* version) { return give(version, 12090); }
DRIVER cuGetErrorName(CUresult error, const char** name) {
  return give(name, error == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_UNKNOWN");
}
DRIVER cuGetErrorString(CUresult error, const char** text) { return cuGetErrorName(error, text); }
DRIVER cuDeviceGetCount(int* count) { return give(count, machine::card_count()); }
DRIVER cuDeviceGet(CUdevice* device, int number) { return give(device, number); }
DRIVER cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return give(value, machine::attribute(which));
}
DRIVER cuDeviceGetName(char* name, int room, CUdevice) {
  std::snprintf(name, room, "%s", machine::card().name);
  return CUDA_SUCCESS;
}
DRIVER cuDeviceGetPCIBusId(char* address, int room, CUdevice device) {
  std::snprintf(address, room, "0000:%02x:00.0", device + 1);
  return CUDA_SUCCESS;
}
DRIVER cuDeviceTotalMem(size_t* bytes, CUdevice) { return give(bytes, machine::total_bytes()); }
DRIVER cuDeviceCanAccessPeer(int* can, CUdevice, CUdevice) { return give(can, false); }
DRIVER cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  give(flags, 0);
  return give(is_active, false);
}
DRIVER cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  machine::count("contexts_on_gpu_" + std::to_string(device));
  return give(context, kFirstContext + device);
}
DRIVER cuCtxGetCurrent(CUcontext* context) { return give(context, current_context); }
DRIVER cuCtxSetCurrent(CUcontext context) {
  current_context = context;
  if (context) machine::current_device() = reinterpret_cast<size_t>(context) - kFirstContext;
  return CUDA_SUCCESS;
}
DRIVER cuCtxGetDevice(CUdevice* device) { return give(device, machine::current_device()); }
DRIVER cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  give(least, 0);
  return give(greatest, -5);
}
DRIVER cuCtxSynchronize() {
  machine::synchronize_all();
  return CUDA_SUCCESS;
}

// Memory

DRIVER cuMemGetInfo(size_t* free, size_t* total) {
  give(free, machine::free_bytes());
  return give(total, machine::total_bytes());
}
DRIVER cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) {
  return give(bytes, 2 << 20);
}
// The handle of an allocation is its size.
DRIVER cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp*, unsigned long long) {
  return machine::take_memory(bytes) ? give(handle, bytes) : CUDA_ERROR_OUT_OF_MEMORY;
}
DRIVER cuMemRelease(CUmemGenericAllocationHandle handle) {
  machine::give_back_memory(handle);
  return CUDA_SUCCESS;
}
DRIVER cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
  return give(address, machine::new_range(bytes, Memory::kDevice));
}
DRIVER cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return machine::take_memory(bytes) ? cuMemAddressReserve(address, bytes, 0, 0, 0) : CUDA_ERROR_OUT_OF_MEMORY;
}
DRIVER cuMemFree(CUdeviceptr address) { return cuMemRelease(machine::remove_range(address).bytes); }
DRIVER cuMemGetAddressRange(CUdeviceptr* start, size_t* bytes, CUdeviceptr address) {
  give(start, machine::range_of(address).start);
  return give(bytes, machine::range_of(address).bytes);
}
DRIVER cuMemHostAlloc(void** host, size_t bytes, unsigned) {
  return give(host, machine::new_range(bytes, Memory::kPinned));
}
DRIVER cuMemFreeHost(void* host) {
  munmap(host, machine::remove_range(reinterpret_cast<size_t>(host)).bytes);
  return CUDA_SUCCESS;
}
DRIVER cuMemHostRegister(void* host, size_t bytes, unsigned) {
  size_t start = reinterpret_cast<size_t>(host);
  if (!current_context) return CUDA_ERROR_INVALID_CONTEXT;
  if (machine::has_fault("pinning")) return CUDA_ERROR_OUT_OF_MEMORY;
  if (machine::range_of(start).kind != Memory::kPageable) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
  machine::add_range({start, bytes, Memory::kPinned});
  machine::count("registered_bytes", bytes);
  return CUDA_SUCCESS;
}
DRIVER cuMemHostUnregister(void* host) {
  if (!current_context) return CUDA_ERROR_INVALID_CONTEXT;
  machine::count("registered_bytes", -double(machine::remove_range(reinterpret_cast<size_t>(host)).bytes));
  return CUDA_SUCCESS;
}
DRIVER cuMemHostGetDevicePointer(CUdeviceptr* address, void* host, unsigned) { return give(address, host); }
DRIVER cuPointerGetAttribute(void* result, CUpointer_attribute which, CUdeviceptr address) {
  Memory kind = machine::range_of(address).kind;
  int* value = static_cast<int*>(result);
  if (kind == Memory::kPageable) return CUDA_ERROR_INVALID_VALUE;
  if (which == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) return give(value, machine::current_device());
  if (which != CU_POINTER_ATTRIBUTE_MEMORY_TYPE) return give(value, 0);
  return give(value, kind == Memory::kPinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
}
DRIVER cuPointerGetAttributes(unsigned, CUpointer_attribute*, void**, CUdeviceptr) { return CUDA_ERROR_INVALID_VALUE; }

DRIVER cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  machine::copy_to_device(stream, to, from, bytes);
  return CUDA_SUCCESS;
}
DRIVER cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  machine::copy_to_host(stream, to, from, bytes);
  return CUDA_SUCCESS;
}
DRIVER cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) { return cuMemcpyHtoDAsync(to, from, bytes, 0); }
DRIVER cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) { return cuMemcpyDtoHAsync(to, from, bytes, 0); }
DRIVER cuMemsetD32Async(CUdeviceptr address, unsigned, size_t, CUstream stream) {
  machine::clear(stream, address);
  return CUDA_SUCCESS;
}
DRIVER cuMemsetD8Async(CUdeviceptr address, unsigned char, size_t, CUstream stream) {
  return cuMemsetD32Async(address, 0, 0, stream);
}
DRIVER cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr, size_t, CUstream stream) {
  return cuMemsetD32Async(to, 0, 0, stream);
}

// Streams and events

DRIVER cuStreamCreate(CUstream* stream, unsigned) { return give(stream, machine::new_stream()); }
DRIVER cuStreamCreateWithPriority(CUstream* stream, unsigned, int) { return cuStreamCreate(stream, 0); }
DRIVER cuStreamSynchronize(CUstream stream) {
  machine::synchronize(stream);
  return CUDA_SUCCESS;
}
DRIVER cuStreamQuery(CUstream stream) {
  return machine::is_reached(machine::record(stream)) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}
DRIVER cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  machine::wait_for_mark(stream, mark_of(event));
  return CUDA_SUCCESS;
}
DRIVER cuLaunchHostFunc(CUstream stream, CUhostFn callback, void* data) {
  machine::call_when_reached(stream, callback, data);
  return CUDA_SUCCESS;
}
DRIVER cuEventCreate(CUevent* event, unsigned) { return give(event, new Mark); }
DRIVER cuEventRecord(CUevent event, CUstream stream) { return give(&mark_of(event), machine::record(stream)); }
DRIVER cuEventQuery(CUevent event) { return machine::is_reached(mark_of(event)) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY; }
DRIVER cuEventSynchronize(CUevent event) {
  machine::sleep_until(mark_of(event));
  return CUDA_SUCCESS;
}
// Only autotuning reads this. Every candidate takes the same time, so that noise alone chooses between them.
DRIVER cuEventElapsedTime(float* milliseconds, CUevent, CUevent) {
  static const char* seed = std::getenv("SIMULATED_TIMER_SEED");
  static std::mt19937 generator(seed ? std::atoi(seed) : 0);
  machine::count("timings");
  return give(milliseconds, seed ? std::uniform_real_distribution(0.1, 0.102)(generator) : 0.1);
}

// Kernels

DRIVER cuModuleLoadData(CUmodule* module, const void*) { return give(module, new char); }
DRIVER cuModuleLoadFatBinary(CUmodule* module, const void* image) { return cuModuleLoadData(module, image); }
DRIVER cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned count, CUjit_option* options, void** values) {
  for (unsigned i = 0; i < count; i++) {
    if (options[i] == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES || options[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES) values[i] = 0;
  }
  return cuModuleLoadData(module, image);
}
DRIVER cuModuleGetFunction(CUfunction* function, CUmodule, const char*) { return give(function, new char); }
DRIVER cuModuleGetGlobal(CUdeviceptr* address, size_t* bytes, CUmodule, const char*) {
  constexpr size_t kRoomForAnyConstant = 64 << 20;
  give(bytes, kRoomForAnyConstant);
  return cuMemAddressReserve(address, kRoomForAnyConstant, 0, 0, 0);
}
DRIVER cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  return give(value, which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0);
}
DRIVER cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int, size_t) { return give(blocks, 2); }
DRIVER cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, CUfunction, int, size_t, unsigned) {
  return give(blocks, 2);
}
DRIVER cuOccupancyMaxPotentialBlockSize(int* blocks, int* threads, CUfunction, CUoccupancyB2DSize, size_t, int) {
  give(blocks, 2 * machine::card().multiprocessors);
  return give(threads, 1024);
}
DRIVER cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, CUstream stream,
                      void**, void**) {
  machine::launch(stream);
  return CUDA_SUCCESS;
}
DRIVER cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction, void**, void**) {
  machine::launch(config->hStream);
  return CUDA_SUCCESS;
}

// CUDA graphs

DRIVER cuGraphCreate(CUgraph* graph, unsigned) { return give(graph, new Graph); }
DRIVER cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return give(status, machine::stream_of(stream).capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
}
DRIVER cuStreamBeginCaptureToGraph(CUstream stream, CUgraph graph, const CUgraphNode*, const CUgraphEdgeData*, size_t,
                                   CUstreamCaptureMode) {
  return give(&machine::stream_of(stream).capture, graph);
}
DRIVER cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  give(graph, machine::stream_of(stream).capture);
  return give(&machine::stream_of(stream).capture, nullptr);
}
DRIVER cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t, const CUDA_KERNEL_NODE_PARAMS*) {
  return add_node(node, graph, 1);
}
DRIVER cuGraphAddMemcpyNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t, const CUDA_MEMCPY3D*, CUcontext) {
  return add_node(node, graph, 1);
}
DRIVER cuGraphAddMemsetNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t, const CUDA_MEMSET_NODE_PARAMS*,
                            CUcontext) {
  return add_node(node, graph, 1);
}
DRIVER cuGraphAddEmptyNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t) { return add_node(node, graph, 0); }
DRIVER cuGraphAddChildGraphNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t, CUgraph child) {
  return add_node(node, graph, graph_of(child).kernels);
}
DRIVER cuGraphAddNode_v2(CUgraphNode* node, CUgraph graph, const CUgraphNode*, const CUgraphEdgeData*, size_t,
                         CUgraphNodeParams* what) {
  return add_node(node, graph, what->type == CU_GRAPH_NODE_TYPE_GRAPH ? graph_of(what->graph.graph).kernels : 1);
}
DRIVER cuGraphChildGraphNodeGetGraph(CUgraphNode node, CUgraph* graph) { return give(graph, node); }
DRIVER cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  return give(count, nodes ? 0 : graph_of(graph).kernels);  // they can be counted, but not listed
}
DRIVER cuGraphGetRootNodes(CUgraph graph, CUgraphNode*, size_t* count) { return give(count, graph_of(graph).kernels > 0); }
DRIVER cuGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  return give(executable, new Graph(graph_of(graph)));
}
DRIVER cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  machine::launch(stream, graph_of(executable).kernels);
  return CUDA_SUCCESS;
}
