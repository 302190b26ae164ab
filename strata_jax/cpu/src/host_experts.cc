// Experts that no device holds. `start` hands them to a worker, the device runs its own experts, and
// `finish` brings the results back or, for a large chunk, copies the experts themselves to the device.
#include <algorithm>
#include <cfenv>
#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "bindings.h"
#include "transfer.h"

namespace strata {
namespace {

void compute(const How& how, const Layout* layouts, const void* const* addresses, const float* x,
             const int32_t* ids, int64_t rows, int64_t slots, float* out) {
  experts(how.runner(), x, ids, rows, slots, layouts[0].at(addresses[0]), layouts[1].at(addresses[1]),
          layouts[2].at(addresses[2]), out);
}

struct Job {
  How how;
  Layout layouts[3];
  const void* addresses[3];
  std::vector<int32_t> ids;
  std::vector<float> x, out;
  int64_t rows = 0, slots = 0;
  bool for_gpu = false;  // a stage on the CPU already counts as busy
  std::fenv_t environment;
  std::once_flag done;

  // Whoever comes first computes, so a job ends even if its worker never gets a core.
  void run() {
    std::call_once(done, [this] {
      std::fesetenv(&environment);
      count_busy_threads(for_gpu);
      compute(how, layouts, addresses, x.data(), ids.data(), rows, slots, out.data());
      count_busy_threads(-for_gpu);
    });
  }
};

// Jobs between their two calls, by the address of the ticket buffer, which needs no read from the device.
class Desk {
 public:
  void leave(const void* ticket, std::shared_ptr<Job> job) {
    std::lock_guard lock(mutex_);
    jobs_[ticket] = job;
    if (!job->rows) return;
    queue_.push_back(job);
    if (workers_ < jobs_.size()) {
      ++workers_;
      std::thread([this] { work(); }).detach();
    }
    ready_.notify_one();
  }

  std::shared_ptr<Job> take(const void* ticket) {
    std::lock_guard lock(mutex_);
    auto node = jobs_.extract(ticket);
    return node ? node.mapped() : nullptr;
  }

 private:
  [[noreturn]] void work() {
    for (;;) {
      std::unique_lock lock(mutex_);
      ready_.wait(lock, [this] { return !queue_.empty(); });
      std::shared_ptr<Job> job = queue_.front();
      queue_.pop_front();
      lock.unlock();
      job->run();
    }
  }

  std::mutex mutex_;
  std::condition_variable ready_;
  std::map<const void*, std::shared_ptr<Job>> jobs_;
  std::deque<std::shared_ptr<Job>> queue_;
  size_t workers_ = 0;
};

Desk& desk() {
  static Desk* instance = new Desk;  // never destroyed: workers may be asleep in it at exit
  return *instance;
}

ffi::Error outcome(const Transfer& transfer) {
  if (!transfer.status()) return ffi::Error::Success();
  return ffi::Error::Internal("the CUDA driver failed to copy host experts, error " +
                              std::to_string(transfer.status()));
}

// `ids` has the missed expert of each slot or, with `copy`, the expert for each scratch slot; -1 is none.
ffi::Error Start(void* stream, Numbers how, Numbers layouts, bool driver, bool copy, F32 x, S32 ids,
                 ffi::AnyBuffer addresses, ffi::Result<S32> ticket, ffi::Result<F32>) {
  Transfer transfer(driver, stream);
  auto job = std::make_shared<Job>();
  job->how = *records<How>(how);
  std::copy_n(records<Layout>(layouts), 3, job->layouts);
  job->for_gpu = driver;
  job->ids.resize(ids.element_count());
  std::fegetenv(&job->environment);
  transfer.sleep_until_idle();
  transfer.to_host(job->ids.data(), ids.typed_data(), ids.size_bytes());
  transfer.to_host(job->addresses, addresses.untyped_data(), sizeof job->addresses);
  transfer.wait();
  if (!copy && !transfer.status()) {
    job->slots = ids.dimensions()[1];
    for (size_t slot = 0; slot < job->ids.size(); ++slot) {
      if (job->ids[slot] >= 0) job->rows = slot / job->slots + 1;
    }
    job->x.resize(job->rows * x.dimensions()[1]);
    job->out.resize(job->x.size() * job->slots);
    transfer.to_host(job->x.data(), x.typed_data(), job->x.size() * sizeof(float));
    transfer.wait();
  }
  if (!transfer.status()) desk().leave(ticket->untyped_data(), job);
  return outcome(transfer);
}

// The results are the missed slots' outputs, or three stacks of scratch slots. The rest of each is not
// written.
ffi::Error Finish(void* stream, bool driver, S32 ticket, F32, ffi::Result<F32>, ffi::RemainingRets results) {
  std::shared_ptr<Job> job = desk().take(ticket.untyped_data());
  if (!job) return ffi::Error::Internal("host experts were finished without being started");
  Transfer transfer(driver, stream);
  auto result = [&](size_t i) {
    return static_cast<uint8_t*>((*results.get<ffi::AnyBuffer>(i))->untyped_data());
  };
  if (job->rows) {
    job->run();
    transfer.to_device(result(0), job->out.data(), job->out.size() * sizeof(float));
  }
  for (size_t part = 0; part < 3 && results.size() == 3; ++part) {
    Stack stack = job->layouts[part].at(job->addresses[part]);
    size_t bytes = stack.first.rows * stack.first.row_bytes;
    for (size_t slot = 0; slot < job->ids.size(); ++slot) {
      if (job->ids[slot] >= 0)
        transfer.to_device(result(part) + slot * bytes, stack[job->ids[slot]].data, bytes);
    }
  }
  return outcome(transfer);
}

template <auto Handler>
struct WithoutStream;

template <class... Args, ffi::Error (*Handler)(void*, Args...)>
struct WithoutStream<Handler> {
  static ffi::Error call(Args... args) { return Handler(nullptr, args...); }
};

template <class Binding>
auto start(Binding binding) {
  return std::move(binding)
      .template Attr<Numbers>("how")
      .template Attr<Numbers>("layouts")
      .template Attr<bool>("driver")
      .template Attr<bool>("copy")
      .template Arg<F32>()
      .template Arg<S32>()
      .template Arg<ffi::AnyBuffer>()
      .template Ret<S32>()
      .template Ret<F32>();
}

template <class Binding>
auto finish(Binding binding) {
  return std::move(binding)
      .template Attr<bool>("driver")
      .template Arg<S32>()
      .template Arg<F32>()
      .template Ret<F32>()
      .RemainingRets();
}

auto on_stream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<void*>>(); }

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(strata_experts_start, WithoutStream<Start>::call, start(ffi::Ffi::Bind()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(strata_experts_finish, WithoutStream<Finish>::call, finish(ffi::Ffi::Bind()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(strata_experts_start_cuda, Start, start(on_stream()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(strata_experts_finish_cuda, Finish, finish(on_stream()));
#pragma GCC visibility pop

// For a Python callback, where the two calls above do not work.
STRATA_EXPORT void strata_host_experts(const How* how, const Layout* layouts, const void* const* addresses,
                                       const float* x, const int32_t* ids, int64_t rows, int64_t slots,
                                       float* out) {
  compute(*how, layouts, addresses, x, ids, rows, slots, out);
}

}  // namespace strata
