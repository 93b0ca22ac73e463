// cuDNN, cuBLAS, NVML and NCCL. Only cuDNN's header is used; the others' handles are void* here, and their statuses int.
#include <cudnn.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstring>

#include "machine.h"

namespace {

struct Handle {
  void* stream = nullptr;
};

// Stores a result, and succeeds.
template <typename Result, typename Value>
int give(Result* result, Value value) {
  *result = (Result)value;
  return 0;
}

int launch(void* stream) {
  machine::launch(stream);
  return 0;
}

bool is_loaded(const char* library) { return dlopen(library, RTLD_LAZY | RTLD_NOLOAD); }

}  // namespace

// cuDNN 9.10.2, with one engine for every graph. Its front end, which checks shapes and versions, is inside TensorFlow.

#define CUDNN EXPORTED cudnnStatus_t

EXPORTED size_t cudnnGetVersion() { return 91002; }
EXPORTED size_t cudnnGetCudartVersion() { return 12090; }
EXPORTED const char* cudnnGetErrorString(cudnnStatus_t) { return "simulated error"; }
CUDNN cudnnGetProperty(libraryPropertyType which, int* value) {
  return cudnnStatus_t(give(value, which == MAJOR_VERSION ? 9 : which == MINOR_VERSION ? 10 : 2));
}
CUDNN cudnnCreate(cudnnHandle_t* handle) { return cudnnStatus_t(give(handle, new Handle)); }
CUDNN cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  return cudnnStatus_t(give(&reinterpret_cast<Handle*>(handle)->stream, stream));
}
CUDNN cudnnGetStream(cudnnHandle_t handle, cudaStream_t* stream) {
  return cudnnStatus_t(give(stream, reinterpret_cast<Handle*>(handle)->stream));
}
// A graph with a matrix product is attention. The real cuDNN compiles that with NVRTC, and does not find pip's copy.
CUDNN cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, cudnnBackendDescriptor_t* descriptor) {
  if (type == CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR) {
    bool has_nvrtc = is_loaded("libnvrtc.so.12") && is_loaded("libnvrtc-builtins.so.12.9");
    if (!has_nvrtc || machine::has_fault("attention")) return CUDNN_STATUS_NOT_SUPPORTED;
    machine::count("attention_products");
  }
  return cudnnStatus_t(give(descriptor, new char));
}
CUDNN cudnnBackendGetAttribute(const cudnnBackendDescriptor_t, cudnnBackendAttributeName_t name,
                               cudnnBackendAttributeType_t type, int64_t room, int64_t* count, void* values) {
  constexpr char kEmptyJson[] = "{}";
  bool is_empty = name == CUDNN_ATTR_ENGINECFG_KNOB_CHOICES || name == CUDNN_ATTR_ENGINE_KNOB_INFO ||
                  type == CUDNN_TYPE_NUMERICAL_NOTE || type == CUDNN_TYPE_BEHAVIOR_NOTE;
  if (count) *count = is_empty ? 0 : type == CUDNN_TYPE_CHAR ? sizeof kEmptyJson : 1;
  if (!values || !room) return CUDNN_STATUS_SUCCESS;
  if (type == CUDNN_TYPE_CHAR) std::strcpy(static_cast<char*>(values), kEmptyJson);
  if (type == CUDNN_TYPE_INT32) give(static_cast<int32_t*>(values), 0);
  if (type == CUDNN_TYPE_INT64) give(static_cast<int64_t*>(values), name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT);
  return CUDNN_STATUS_SUCCESS;
}
CUDNN cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t, cudnnBackendDescriptor_t) {
  return cudnnStatus_t(launch(reinterpret_cast<Handle*>(handle)->stream));
}

// cuBLAS 12.9.3. Arguments after the last one that is needed are left out, which C's calling convention allows.

EXPORTED int cublasCreate_v2(void** handle) { return give(handle, new Handle); }
EXPORTED int cublasGetVersion_v2(void*, int* version) { return give(version, 120903); }
EXPORTED int cublasSetStream_v2(Handle* handle, void* stream) { return give(&handle->stream, stream); }
EXPORTED int cublasGetStream_v2(Handle* handle, void** stream) { return give(stream, handle->stream); }
EXPORTED int cublasGemmEx(Handle* handle) { return launch(handle->stream); }
EXPORTED int cublasGemmStridedBatchedEx(Handle* handle) { return launch(handle->stream); }
EXPORTED int cublasLtCreate(void** handle) { return give(handle, new Handle); }
EXPORTED int cublasLtMatmulDescCreate(void** descriptor) { return give(descriptor, new char); }
EXPORTED int cublasLtMatrixLayoutCreate(void** descriptor) { return give(descriptor, new char); }
EXPORTED int cublasLtMatmulPreferenceCreate(void** descriptor) { return give(descriptor, new char); }
EXPORTED int cublasLtMatmulDescGetAttribute(void*, int, void* value, size_t bytes) {
  std::memset(value, 0, bytes);
  return 0;
}
EXPORTED int cublasLtMatrixLayoutGetAttribute(void*, int, void* value, size_t bytes) {
  return cublasLtMatmulDescGetAttribute(nullptr, 0, value, bytes);
}
EXPORTED int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void* results, int* count) {
  constexpr size_t kBytesOfAResult = 96;
  std::memset(results, 0, kBytesOfAResult);
  return give(count, 1);
}
EXPORTED int cublasLtMatmul(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
                            void*, size_t, void* stream) {
  return launch(stream);
}

// NVML, which knows the driver's version and no card.

constexpr int kNvmlNotSupported = 3;

EXPORTED const char* nvmlErrorString(int) { return "simulated error"; }
EXPORTED int nvmlSystemGetDriverVersion(char* version, unsigned room) {
  std::snprintf(version, room, "575.57.08");
  return 0;
}
EXPORTED int nvmlDeviceGetCount_v2(unsigned* count) { return give(count, 0); }
EXPORTED int nvmlDeviceGetHandleByPciBusId_v2() { return kNvmlNotSupported; }

// NCCL. Nothing passes between the ranks: Horovod's negotiation, over the real MPI, keeps them in step.

struct Communicator {
  long allreduces = 0;
};
constexpr size_t kCommunicatorBytes = 400 << 20;
constexpr int kNcclCudaError = 1;
constexpr int kNcclSystemError = 2;
constexpr int kNcclFloat16 = 6;

EXPORTED const char* ncclGetErrorString(int) { return "simulated error"; }
EXPORTED int ncclCommInitRank(void** communicator) {
  return machine::take_memory(kCommunicatorBytes) ? give(communicator, new Communicator) : kNcclCudaError;
}
EXPORTED int ncclCommGetAsyncError(Communicator* communicator, int* error) {
  return give(error, machine::has_fault("nccl") && communicator->allreduces > 10 ? kNcclSystemError : 0);
}
EXPORTED int ncclAllReduce(const void*, void*, size_t count, int type, int, Communicator* communicator, void* stream) {
  communicator->allreduces++;
  machine::allreduce(stream, count * (type == kNcclFloat16 ? 2 : 4));
  return 0;
}
