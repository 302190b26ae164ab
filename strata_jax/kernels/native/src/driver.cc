#include "driver.h"

#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>

#include "kernels.h"

namespace strata {
namespace {

constexpr int kOutOfMemory = 2, kNotInitialized = 3;  // the driver's own codes

template <class... Args>
int succeed(Args...) {
  return 0;
}

int allocate(void** memory, size_t bytes, unsigned) {
  *memory = std::malloc(bytes);
  return *memory ? 0 : kOutOfMemory;
}

int copy(void* to, const void* from, size_t bytes, void*) {
  std::memcpy(to, from, bytes);
  return 0;
}

constexpr Driver kCpu = {
    .stream_context = succeed,
    .push_context = succeed,
    .pop_context = succeed,
    .allocate_pinned = allocate,
    .to_host = copy,
    .to_device = copy,
    .create_stream = succeed,
    .wait_for_stream = succeed,
    .create_event = succeed,
    .record_event = succeed,
    .wait_for_event = succeed,
};

Driver opened;

}  // namespace

STRATA_EXPORT int strata_open_driver(const char* path) {
  void* library = dlopen(path, RTLD_NOW);
  if (!library) return false;
  bool complete = true;
  auto find = [&]<class F>(F& function, const char* name) {
    function = reinterpret_cast<F>(dlsym(library, name));
    complete = complete && function;
  };
  Driver found;
  find(found.stream_context, "cuStreamGetCtx");
  find(found.push_context, "cuCtxPushCurrent_v2");
  find(found.pop_context, "cuCtxPopCurrent_v2");
  find(found.allocate_pinned, "cuMemHostAlloc");
  find(found.to_host, "cuMemcpyDtoHAsync_v2");
  find(found.to_device, "cuMemcpyHtoDAsync_v2");
  find(found.create_stream, "cuStreamCreate");
  find(found.wait_for_stream, "cuStreamSynchronize");
  find(found.create_event, "cuEventCreate");
  find(found.record_event, "cuEventRecord");
  find(found.wait_for_event, "cuEventSynchronize");
  if (complete) opened = found;
  return complete;
}

void check(int status) {
  if (status) throw std::runtime_error("the CUDA driver failed with error " + std::to_string(status));
}

Stream Stream::of(bool cuda, void* handle) {
  Stream stream = {.driver = cuda ? &opened : &kCpu, .context = nullptr, .handle = handle};
  if (!stream.driver->stream_context) check(kNotInitialized);
  check(stream.driver->stream_context(handle, &stream.context));
  return stream;
}

CurrentContext::CurrentContext(const Stream& stream) : driver_(*stream.driver) {
  check(driver_.push_context(stream.context));
}

CurrentContext::~CurrentContext() {
  void* popped;
  driver_.pop_context(&popped);
}

}  // namespace strata
