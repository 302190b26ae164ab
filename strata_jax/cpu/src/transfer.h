// Copies between host memory and a device's buffers: plain ones, or through the CUDA driver.
#pragma once

#include <cstddef>

namespace strata {

class Transfer {
 public:
  Transfer(bool driver, void* stream);
  ~Transfer();

  void to_host(void* host, const void* device, size_t bytes);    // complete after `wait`
  void to_device(void* device, const void* host, size_t bytes);  // the host's copy is free on return
  void wait();
  // For the long wait on the device's own work: `wait`, and a copy to pageable memory, would spin on a core.
  void sleep_until_idle();

  // The first driver error, after which nothing more is copied.
  int status() const { return status_; }

 private:
  bool driver_, pushed_ = false;
  void* stream_;
  int status_ = 0;
};

}  // namespace strata
