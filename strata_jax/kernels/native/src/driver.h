// The few calls of the CUDA driver that host experts need. It is opened at run time, so the build needs no
// toolkit and tests can supply a fake.
#pragma once

#include <cstddef>

namespace strata {

// Each call returns zero or the driver's error code.
struct Driver {
  static constexpr unsigned kBlockingSync = 1, kDisableTiming = 2;  // flags of an event
  static constexpr unsigned kNonBlocking = 1;                       // of a stream

  int (*stream_context)(void* stream, void** context);
  int (*push_context)(void* context);
  int (*pop_context)(void** context);
  int (*allocate_pinned)(void** memory, size_t bytes, unsigned flags);
  int (*to_host)(void* host, const void* device, size_t bytes, void* stream);
  int (*to_device)(void* device, const void* host, size_t bytes, void* stream);
  int (*create_stream)(void** stream, unsigned flags);
  int (*wait_for_stream)(void* stream);
  int (*create_event)(void** event, unsigned flags);
  int (*record_event)(void* event, void* stream);
  int (*wait_for_event)(void* event);
};

// Throws for a driver's error code.
void check(int status);

// One of XLA's streams.
struct Stream {
  const Driver* driver;
  void* context;
  void* handle;

  // Without `cuda`, the device is the CPU, and a copy is done by the time it has been queued.
  static Stream of(bool cuda, void* handle);

  bool operator==(const Stream&) const = default;
};

// The driver may be called on this thread while one exists.
class CurrentContext {
 public:
  explicit CurrentContext(const Stream& stream);
  CurrentContext(const CurrentContext&) = delete;
  ~CurrentContext();

 private:
  const Driver& driver_;
};

}  // namespace strata
