// Experts that no device holds, as two calls round the device's own experts.
//
// `start` only queues copies to the host, so XLA goes on to queue the device's experts. While those run,
// `finish` waits for the copies, computes missed experts or uploads them, and queues the results.
#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

#include "bindings.h"
#include "host_stacks.h"
#include "transfer.h"

namespace strata {
namespace {

using ExpertNumbers = std::span<const int32_t>;  // see host_stacks.h; -1 is none

// Counted, so that tests can tell which way the misses went.
std::atomic<int64_t> slots_computed, experts_uploaded;

HostStacks& host_stacks() {
  static HostStacks* instance = new HostStacks;  // never destroyed: a program may be running at exit
  return *instance;
}

// A layer between its two calls.
struct Job {
  Transfer::Borrowed transfer;
  size_t rows, slots, width, wanted;  // the sizes of what is being downloaded
  std::vector<uint8_t*> stacks;       // as `start` was given them
};

// Jobs by the address of their ticket buffer, which needs no read from the device.
class Desk {
 public:
  // A program that failed between its two calls has left a job behind, which this replaces.
  void leave(const void* ticket, Job job) {
    std::lock_guard lock(mutex_);
    jobs_.insert_or_assign(ticket, std::move(job));
  }

  Job take(const void* ticket) {
    std::lock_guard lock(mutex_);
    auto node = jobs_.extract(ticket);
    if (!node) throw std::logic_error("finished without being started");
    return std::move(node.mapped());
  }

 private:
  std::mutex mutex_;
  std::map<const void*, Job> jobs_;
};

Desk& desk() {
  static Desk* instance = new Desk;  // never destroyed: a program may be running at exit
  return *instance;
}

// Writes the slots of `out` that have a missed expert, and no others.
void compute(const How& how, const float* x, ExpertNumbers missed, size_t slots, float* out) {
  const int32_t highest = std::ranges::max(missed);
  if (highest < 0) return;
  const HostStack& stack = host_stacks().holding(highest);
  std::vector<int32_t> ids(missed.size(), -1);
  size_t rows = 0;
  for (size_t slot = 0; slot < missed.size(); ++slot) {
    if (missed[slot] < 0) continue;
    ids[slot] = stack.expert(missed[slot]);
    rows = slot / slots + 1;
  }
  experts(how.runner(), x, ids.data(), rows, slots, stack.glu, out);
  slots_computed += std::ranges::count_if(ids, [](int32_t id) { return id >= 0; });
}

// One copy for each run of missed slots, straight into the device's result, so no kernel has to merge the
// two.
void send_slots(Transfer& transfer, ExpertNumbers missed, size_t slot_bytes, const uint8_t* outbox,
                uint8_t* y) {
  for (size_t first = 0, end; first < missed.size(); first = end + 1) {
    for (end = first; end < missed.size() && missed[end] >= 0;) ++end;
    const size_t offset = first * slot_bytes;
    if (end > first) transfer.send(y + offset, {outbox + offset, (end - first) * slot_bytes});
  }
}

// The wanted experts come first in `wanted`, and go to the same places in the device's three stacks.
void upload(Transfer& transfer, const How& how, ExpertNumbers wanted, std::span<uint8_t* const> stacks) {
  wanted = {wanted.begin(), std::ranges::find(wanted, -1)};
  if (wanted.empty()) return;
  const HostStack& stack = host_stacks().holding(wanted[0]);
  for (size_t i = 0; i < Glu::kParts; ++i) {
    const Stack& part = stack.glu.stacks[i];
    std::vector<const uint8_t*> matrices;
    for (int32_t number : wanted) matrices.push_back(part[stack.expert(number)].data);
    transfer.upload(stacks[i], matrices, part.first.rows * part.first.row_bytes, how.runner().budget);
  }
  experts_uploaded += wanted.size();
}

template <class Buffer>
uint8_t* address(const Buffer& buffer) {
  return static_cast<uint8_t*>(buffer.untyped_data());
}

std::vector<uint8_t*> addresses(ffi::RemainingRets results) {
  std::vector<uint8_t*> found;
  for (size_t i = 0; i < results.size(); ++i) found.push_back(address(**results.get<ffi::AnyBuffer>(i)));
  return found;
}

// No exception may reach XLA.
template <class Work>
ffi::Error guarded(const Work& work) {
  try {
    work();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("host experts: ") + error.what());
  }
}

// `missed` has the experts to compute for the first rows of `x`. If there are `stacks`, an operand more has
// the experts to upload. The stacks are results of this call so that XLA lends their memory to no kernel
// between the two calls. The device's `slots` pass through, which makes its kernels come after this call.
ffi::Error Start(void* handle, bool driver, S32 /*slots*/, F32 x, S32 missed, ffi::RemainingArgs more,
                 ffi::Result<S32> /*slots*/, ffi::Result<S32> ticket, ffi::RemainingRets stacks) {
  return guarded([&] {
    const Stream stream = Stream::of(driver, handle);
    const CurrentContext context(stream);
    Bytes wanted;
    if (!more.empty()) wanted = {address(*more.get<S32>(0)), more.get<S32>(0)->size_bytes()};
    Job job = {
        .transfer = Transfer::borrow(stream),
        .rows = size_t(missed.dimensions()[0]),
        .slots = size_t(missed.dimensions()[1]),
        .width = size_t(x.dimensions()[1]),
        .wanted = wanted.size() / sizeof(int32_t),
        .stacks = addresses(stacks),
    };
    // Dead rows of `x` come too, since learning the live count first would take a second wait.
    const Bytes inputs = {address(x), job.rows * job.width * sizeof(float)};
    job.transfer->download({inputs, {address(missed), missed.size_bytes()}, wanted});
    desk().leave(address(*ticket), std::move(job));
  });
}

// `y` and the stacks pass through. Of the stacks, only the places of wanted experts are written.
ffi::Error Finish(void* handle, bool driver, Numbers settings, S32 ticket, F32 /*y*/,
                  ffi::RemainingArgs /*stacks*/, ffi::Result<F32> y, ffi::RemainingRets stacks) {
  return guarded([&] {
    const Job job = desk().take(address(ticket));
    const How& how = *records<How>(settings);
    Transfer& transfer = *job.transfer;
    if (Stream::of(driver, handle) != transfer.stream()) throw std::logic_error("started on another stream");
    const CurrentContext context(transfer.stream());
    // Had XLA moved the stacks, kernels that are still to run could be using their new memory.
    if (addresses(stacks) != job.stacks) transfer.download({});

    const float* x = reinterpret_cast<const float*>(transfer.wait());
    const int32_t* numbers = reinterpret_cast<const int32_t*>(x + job.rows * job.width);
    const ExpertNumbers missed(numbers, job.rows * job.slots);
    const ExpertNumbers wanted(numbers + missed.size(), job.wanted);
    upload(transfer, how, wanted, addresses(stacks));

    const size_t slot_bytes = job.width * sizeof(float);
    uint8_t* outbox = transfer.outbox(missed.size() * slot_bytes);
    compute(how, x, missed, job.slots, reinterpret_cast<float*>(outbox));
    send_slots(transfer, missed, slot_bytes, outbox, address(*y));
  });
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
      .template Attr<bool>("driver")
      .template Arg<S32>()
      .template Arg<F32>()
      .template Arg<S32>()
      .RemainingArgs()
      .template Ret<S32>()
      .template Ret<S32>()
      .RemainingRets();
}

template <class Binding>
auto finish(Binding binding) {
  return std::move(binding)
      .template Attr<bool>("driver")
      .template Attr<Numbers>("how")
      .template Arg<S32>()
      .template Arg<F32>()
      .RemainingArgs()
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

STRATA_EXPORT int64_t strata_number_host_experts(const Layout* layouts, const void* const* data,
                                                 const Affine* affines, const Activation* activation,
                                                 int64_t count) {
  Glu glu = {.activation = *activation};
  for (size_t part = 0; part < Glu::kParts; ++part) {
    glu.stacks[part] = layouts[part].at(data[part]);
    glu.affines[part] = affines[part];
  }
  return host_stacks().add(glu, count);
}

// For a Python callback, where the two calls above do not work. Returns whether it succeeded.
STRATA_EXPORT bool strata_host_experts(const How* how, const float* x, const int32_t* missed, int64_t rows,
                                       int64_t slots, float* out) {
  return guarded([&] { compute(*how, x, {missed, size_t(rows * slots)}, slots, out); }).success();
}

STRATA_EXPORT int64_t strata_host_slots_computed() { return slots_computed; }
STRATA_EXPORT int64_t strata_host_experts_uploaded() { return experts_uploaded; }

}  // namespace strata
