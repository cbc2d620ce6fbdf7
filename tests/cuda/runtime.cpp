// The calls of the CUDA runtime, the driver and cuBLAS whose effects matter. build.py gives every
// other one a body that only reports success.
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstring>

#include "cards.h"

using namespace standin;

namespace {

constexpr int kVersion = 13000;
constexpr int kCapability = 9;

cudaError_t as_error(Outcome outcome) {
  switch (outcome) {
    case Outcome::kNotReady:
      return cudaErrorNotReady;
    case Outcome::kAsserted:
      return cudaErrorAssert;
    case Outcome::kWrongCard:
      return cudaErrorInvalidResourceHandle;
    default:
      return cudaSuccess;
  }
}

Event& event_of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

template <typename Result, typename Value>
cudaError_t answer(Result* result, Value value) {
  if (result) {
    *result = value;
  }
  return cudaSuccess;
}

thread_local void* configured_stream;  // from kernel<<<...>>> to its launch

}  // namespace

extern "C" {

// Cards

cudaError_t cudaGetDeviceCount(int* count) { return answer(count, visible_cards()); }

cudaError_t cudaGetDevice(int* card) { return answer(card, current_card()); }

cudaError_t cudaSetDevice(int card) {
  if (card < 0 || card >= visible_cards()) {
    return cudaErrorInvalidDevice;
  }
  current_card() = card;
  open_context();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int card) {
  *properties = {
      .name = "Stand-in",
      .totalGlobalMem = kCardBytes,
      .sharedMemPerBlock = 48 << 10,
      .regsPerBlock = 1 << 16,
      .warpSize = 32,
      .maxThreadsPerBlock = 1024,
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {0x7fffffff, 0xffff, 0xffff},
      .major = kCapability,
      .multiProcessorCount = 132,
      .maxThreadsPerMultiProcessor = 2048,
      .sharedMemPerMultiprocessor = 228 << 10,
      .regsPerMultiprocessor = 1 << 16,
      .sharedMemPerBlockOptin = 227 << 10,
      .maxBlocksPerMultiProcessor = 32,
  };
  properties->uuid.bytes[0] = physical_card(card);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      return answer(value, kCapability);
    case cudaDevAttrComputeCapabilityMinor:
      return answer(value, 0);
    default:
      return answer(value, 1024);  // the rest are limits, which only size a launch
  }
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, 1); }

cudaError_t cudaDriverGetVersion(int* version) { return answer(version, kVersion); }

cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, kVersion); }

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorAssert:
      return "device-side assert triggered";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    default:
      return "invalid resource handle";
  }
}

const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

// Memory

cudaError_t cudaMalloc(void** block, size_t bytes) {
  *block = allocate(bytes, current_card());
  return *block ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaHostAlloc(void** block, size_t bytes, unsigned) {
  return answer(block, allocate(bytes, kPinned));
}

cudaError_t cudaFree(void* block) {
  release(block);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* block) { return cudaFree(block); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  open_context();
  *free = free_bytes(current_card());
  return answer(total, kCardBytes);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {};
  int owner = owner_of(address);
  if (owner != kUnknown) {
    attributes->type = owner == kPinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = std::max(owner, 0);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(
    void* target, const void* source, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  if (!inside_operator()) {  // such as Horovod's, into its fusion buffer
    touch(stream_of(stream), source, bytes, false, "cudaMemcpyAsync");
    touch(stream_of(stream), target, bytes, true, "cudaMemcpyAsync");
    std::memmove(target, source, bytes);
  } else if (kind == cudaMemcpyDeviceToHost) {
    std::memset(target, 0, bytes);  // the operator may take it for a size, and zero is harmless
  }
  return as_error(launch(stream_of(stream)));
}

// Streams and events

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  answer(least, 0);
  return answer(greatest, -5);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  open_context();
  return answer(stream, reinterpret_cast<cudaStream_t>(new_stream()));
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  open_context();
  return answer(event, reinterpret_cast<cudaEvent_t>(new Event{current_card()}));
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete &event_of(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return as_error(record(event_of(event), stream_of(stream)));
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  wait(stream_of(stream), event_of(event));
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return as_error(query(event_of(event))); }

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  thread_local int unanswered = 0;  // a stream that is polled catches up, as an event does
  Event now;
  record(now, stream_of(stream));
  now.queries = unanswered;
  Outcome outcome = query(now);
  unanswered = outcome == Outcome::kNotReady ? now.queries : 0;
  return as_error(outcome);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return as_error(synchronize(event_of(event)));
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return as_error(synchronize(stream_of(stream)));
}

cudaError_t cudaDeviceSynchronize() { return as_error(synchronize_card()); }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  return answer(milliseconds, 1);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return answer(status, cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(
    cudaStream_t, cudaStreamCaptureStatus* status, unsigned long long*, cudaGraph_t*,
    const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return answer(status, cudaStreamCaptureStatusNone);
}

// Kernels

void* __cudaRegisterFatBinary(void* binary) { return binary; }

cudaError_t __cudaPushCallConfiguration(dim3, dim3, size_t, void* stream) {
  return answer(&configured_stream, stream);
}

cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, void** stream) {
  return answer(stream, configured_stream);
}

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return as_error(launch(stream_of(stream)));
}

cudaError_t __cudaLaunchKernel(void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return as_error(launch(stream_of(stream)));
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {
      .maxThreadsPerBlock = 1024,
      .ptxVersion = 10 * kCapability,
      .binaryVersion = 10 * kCapability,
  };
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int* blocks, const void*, int, size_t, unsigned) {
  return answer(blocks, 2);
}

// The driver, which lives in this same library

cudaError_t cudaGetDriverEntryPointByVersion(
    const char* name, void** function, unsigned, unsigned long long,
    cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  return answer(status, cudaDriverEntryPointSuccess);
}

int cuInit(unsigned) { return cudaSuccess; }

int cuCtxGetCurrent(void** context) { return answer(context, &configured_stream); }  // not null

int cuCtxGetDevice(int* card) { return answer(card, current_card()); }

int cuDevicePrimaryCtxGetState(int card, unsigned*, int* is_active) {
  return answer(is_active, has_context(card));
}

// cuBLAS

int cublasCreate_v2(void** handle) { return answer(handle, new int); }

int cublasLtCreate(void** handle) { return answer(handle, new int); }

int cublasLtMatmulAlgoGetHeuristic(
    void*, void*, void*, void*, void*, void*, void*, int, void*, int* algorithms) {
  return answer(algorithms, 1);
}

}  // extern "C"
