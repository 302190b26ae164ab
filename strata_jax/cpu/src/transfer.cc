// The driver is opened at run time, so the build needs no CUDA toolkit and tests can supply a fake.
#include "transfer.h"

#include <dlfcn.h>

#include <cstring>

#include "kernels.h"

namespace strata {
namespace {

// The driver's own codes.
constexpr int kNotInitialized = 3;
constexpr unsigned kBlockingSync = 1, kDisableTiming = 2;

struct Driver {
  int (*stream_context)(void* stream, void** context);
  int (*push_context)(void* context);
  int (*pop_context)(void** context);
  int (*to_host)(void* host, const void* device, size_t bytes, void* stream);
  int (*to_device)(void* device, const void* host, size_t bytes, void* stream);
  int (*synchronize)(void* stream);
  int (*create_event)(void** event, unsigned flags);
  int (*record_event)(void* event, void* stream);
  int (*wait_for_event)(void* event);
  int (*destroy_event)(void* event);
} cuda;

}  // namespace

STRATA_EXPORT int strata_open_driver(const char* path) {
  void* library = dlopen(path, RTLD_NOW);
  auto find = [library]<class F>(F& function, const char* name) {
    return (function = reinterpret_cast<F>(dlsym(library, name))) != nullptr;
  };
  Driver found;
  bool complete =
      library && find(found.stream_context, "cuStreamGetCtx") &&
      find(found.push_context, "cuCtxPushCurrent_v2") && find(found.pop_context, "cuCtxPopCurrent_v2") &&
      find(found.to_host, "cuMemcpyDtoHAsync_v2") && find(found.to_device, "cuMemcpyHtoDAsync_v2") &&
      find(found.synchronize, "cuStreamSynchronize") && find(found.create_event, "cuEventCreate") &&
      find(found.record_event, "cuEventRecord") && find(found.wait_for_event, "cuEventSynchronize") &&
      find(found.destroy_event, "cuEventDestroy_v2");
  if (complete) cuda = found;
  return complete;
}

Transfer::Transfer(bool driver, void* stream) : driver_(driver), stream_(stream) {
  if (!driver) return;
  void* context = nullptr;
  status_ = cuda.stream_context ? cuda.stream_context(stream, &context) : kNotInitialized;
  if (!status_) status_ = cuda.push_context(context);
  pushed_ = !status_;
}

Transfer::~Transfer() {
  void* context;
  if (pushed_) cuda.pop_context(&context);
}

void Transfer::to_host(void* host, const void* device, size_t bytes) {
  if (status_ || !bytes) return;
  if (driver_)
    status_ = cuda.to_host(host, device, bytes, stream_);
  else
    std::memcpy(host, device, bytes);
}

// From pageable memory, the driver has staged the bytes by the time it returns.
void Transfer::to_device(void* device, const void* host, size_t bytes) {
  if (status_ || !bytes) return;
  if (driver_)
    status_ = cuda.to_device(device, host, bytes, stream_);
  else
    std::memcpy(device, host, bytes);
}

void Transfer::sleep_until_idle() {
  if (!driver_ || status_) return;
  void* event = nullptr;
  status_ = cuda.create_event(&event, kBlockingSync | kDisableTiming);
  if (status_) return;
  status_ = cuda.record_event(event, stream_);
  if (!status_) status_ = cuda.wait_for_event(event);
  cuda.destroy_event(event);
}

void Transfer::wait() {
  if (driver_ && !status_) status_ = cuda.synchronize(stream_);
}

}  // namespace strata
