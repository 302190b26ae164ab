// Experts that no device holds, as two calls round the device's own experts: for chunks, and for the windows
// that have no mailbox.
//
// `start` only queues copies to the host, so XLA goes on to queue the device's experts. While those run,
// `finish` waits for the copies, computes missed experts or uploads them, and queues the results.
#include "host_experts.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <future>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "bindings.h"
#include "host_stacks.h"
#include "transfer.h"
#include "waves.h"

namespace strata {
namespace {

// Counted, so that tests can tell which way the misses went.
std::atomic<int64_t> slots_computed, experts_uploaded;

HostStacks& host_stacks() {
  static HostStacks* instance = new HostStacks;  // never destroyed: a program may be running at exit
  return *instance;
}

// A layer between its two calls.
struct Job {
  Transfer::Borrowed transfer;
  size_t rows, slots, width;     // the sizes of what is being downloaded
  std::vector<uint8_t*> stacks;  // as `start` was given them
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

template <class Work>
double seconds_of(const Work& work) {
  const auto began = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
}

// One copy for each run of missed slots, straight into the device's result, so no kernel has to merge the
// two. In the outbox they follow each other.
void send_slots(Transfer& transfer, ExpertNumbers missed, size_t slot_bytes, const uint8_t* outbox,
                uint8_t* y) {
  for (size_t first = 0, end; first < missed.size(); first = end + 1) {
    for (end = first; end < missed.size() && missed[end] >= 0;) ++end;
    const size_t bytes = (end - first) * slot_bytes;
    if (bytes) transfer.send(y + first * slot_bytes, {outbox, bytes});
    outbox += bytes;
  }
}

// Which of a layer's missed experts are uploaded, and how much work that leaves for the CPU.
struct Division {
  std::vector<int32_t> uploaded;
  std::vector<int64_t> rows_of;  // each of the layer's experts
  int64_t cpu_rows = 0;          // with kReadingRows for each expert
};

Division divide(const HostStack& stack, ExpertNumbers missed, size_t room, bool by_cost) {
  Division division = {.rows_of = std::vector<int64_t>(stack.count)};
  std::vector<int64_t>&rows_of = division.rows_of, rows;
  for (int32_t number : missed) {
    if (number >= 0) ++rows_of[stack.expert(number)];
  }
  std::vector<int32_t>& busiest = division.uploaded;
  for (int32_t expert = 0; expert < stack.count; ++expert) {
    if (rows_of[expert]) busiest.push_back(expert);
  }
  std::ranges::sort(busiest, {}, [&](int32_t expert) { return std::pair(-rows_of[expert], expert); });
  for (int32_t expert : busiest) rows.push_back(rows_of[expert]);
  busiest.resize(by_cost ? stack.costs.uploads(rows, room) : std::min(rows.size(), room));
  for (size_t i = busiest.size(); i < rows.size(); ++i)
    division.cpu_rows += rows[i] + MissCosts::kReadingRows;
  return division;
}

// The experts go to the first places of the device's three stacks, as they come from the disk. Returns them
// in that order, once they are there.
std::vector<int32_t> upload(Transfer& transfer, Budget budget, const Glu& glu, const Division& division,
                            std::span<uint8_t* const> stacks) {
  Waves waves(glu.stacks);
  for (int32_t expert : division.uploaded) waves.choose(expert, division.rows_of[expert]);
  std::vector<int32_t> sent;
  try {
    for (std::span<const Waves::Arrival> wave; !(wave = waves.next()).empty();) {
      for (size_t part = 0; part < Glu::kParts; ++part) {
        std::vector<const uint8_t*> matrices;
        for (const Waves::Arrival& arrival : wave) matrices.push_back(arrival.data[part]);
        const int64_t bytes = glu.stacks[part].bytes();
        transfer.upload(stacks[part] + sent.size() * bytes, matrices, bytes, budget);
      }
      for (const Waves::Arrival& arrival : wave) sent.push_back(division.uploaded[arrival.choice]);
    }
  } catch (...) {
    if (!sent.empty()) transfer.wait_for_uploads();  // XLA frees their memory next
    throw;
  }
  transfer.wait_for_uploads();
  experts_uploaded += sent.size();
  return sent;
}

// A layer's buffers on the device, which the host writes.
struct Results {
  uint8_t* y;
  std::vector<uint8_t*> stacks;  // none, if there is no room for experts
  size_t room = 0;
  std::span<int32_t> chosen;  // each expert's place in the stacks, and then the expert in each place
};

// Computes some of the missed experts, and meanwhile uploads the others.
void serve(Transfer& transfer, Runner run, const Job& job, const Results& results, bool by_cost) {
  const float* x = reinterpret_cast<const float*>(transfer.wait());
  const int32_t* numbers = reinterpret_cast<const int32_t*>(x + job.rows * job.width);
  std::vector<int32_t> missed(numbers, numbers + job.rows * job.slots), chosen(results.chosen.size(), -1);
  const int32_t highest = std::ranges::max(missed);
  const HostStack* stack = highest >= 0 && results.room ? &host_stacks().holding(highest) : nullptr;
  const Division division = stack ? divide(*stack, missed, results.room, by_cost) : Division{};
  std::vector<bool> is_uploaded(stack ? stack->count : 0);
  for (int32_t expert : division.uploaded) is_uploaded[expert] = true;
  std::vector<int32_t> places(missed.size());
  size_t computed = 0;
  for (size_t slot = 0; slot < missed.size(); ++slot) {
    if (stack && missed[slot] >= 0 && is_uploaded[stack->expert(missed[slot])]) missed[slot] = -1;
    if (missed[slot] >= 0) places[slot] = computed++;
  }

  const size_t slot_bytes = job.width * sizeof(float), chosen_bytes = results.chosen.size_bytes();
  uint8_t* outbox = transfer.outbox(computed * slot_bytes + chosen_bytes);
  // The upload mostly waits for the bus, so it is the one that gets a new thread.
  const bool has_both = computed && !division.uploaded.empty();
  std::vector<int32_t> sent;
  auto uploading = std::async(has_both ? std::launch::async : std::launch::deferred, [&] {
    std::optional<CurrentContext> context;
    if (has_both) context.emplace(transfer.stream());
    return seconds_of([&] { sent = upload(transfer, run.budget, stack->glu, division, results.stacks); });
  });
  const double cpu_seconds = seconds_of(
      [&] { compute_missed(run, x, missed, job.slots, reinterpret_cast<float*>(outbox), places.data()); });
  const double bus_seconds = division.uploaded.empty() ? 0 : uploading.get();
  for (size_t place = 0; place < sent.size(); ++place) {
    chosen.at(sent[place]) = place;
    chosen[chosen.size() - results.room + place] = sent[place];
  }
  send_slots(transfer, missed, slot_bytes, outbox, results.y);
  if (chosen_bytes) {
    uint8_t* own = outbox + computed * slot_bytes;
    std::memcpy(own, chosen.data(), chosen_bytes);
    transfer.send(reinterpret_cast<uint8_t*>(results.chosen.data()), {own, chosen_bytes});
  }
  if (!stack) return;
  double bytes = 0;
  for (const Stack& part : stack->glu.stacks) bytes += part.bytes();
  stack->costs.bus.note(bytes * division.uploaded.size(), bus_seconds);
  stack->costs.cpu.note(bytes * division.cpu_rows, computed ? cpu_seconds : 0);
}

template <class Buffer>
uint8_t* address(const Buffer& buffer) {
  return static_cast<uint8_t*>(buffer.untyped_data());
}

std::vector<uint8_t*> stacks_among(ffi::RemainingRets results) {
  std::vector<uint8_t*> found;
  for (size_t i = 0; i < std::min<size_t>(results.size(), Glu::kParts); ++i)
    found.push_back(address(**results.get<ffi::AnyBuffer>(i)));
  return found;
}

// `missed` has each slot's expert, if the device lacks it. The stacks, if any, are results of this call so
// that XLA lends their memory to no kernel between the two calls. The device's `ids` pass through, which
// makes its kernels come after this call.
ffi::Error Start(void* handle, bool driver, S32 /*ids*/, F32 x, S32 missed, ffi::Result<S32> /*ids*/,
                 ffi::Result<S32> ticket, ffi::RemainingRets stacks) {
  return guarded([&] {
    const Stream stream = Stream::of(driver, handle);
    const CurrentContext context(stream);
    Job job = {
        .transfer = Transfer::borrow(stream),
        .rows = size_t(missed.dimensions()[0]),
        .slots = size_t(missed.dimensions()[1]),
        .width = size_t(x.dimensions()[1]),
        .stacks = stacks_among(stacks),
    };
    // Dead rows of `x` come too, since learning the live count first would take a second wait.
    job.transfer->download({{address(x), x.size_bytes()}, {address(missed), missed.size_bytes()}});
    desk().leave(address(*ticket), std::move(job));
  });
}

// `y` and the stacks pass through, and after the stacks comes `Results::chosen`. Unless `by_cost`, all that
// have room are uploaded.
ffi::Error Finish(void* handle, bool driver, bool by_cost, Numbers how, S32 ticket, F32 /*y*/,
                  ffi::RemainingArgs /*stacks*/, ffi::Result<F32> y, ffi::RemainingRets more) {
  return guarded([&] {
    const Job job = desk().take(address(ticket));
    Transfer& transfer = *job.transfer;
    if (Stream::of(driver, handle) != transfer.stream()) throw std::logic_error("started on another stream");
    const CurrentContext context(transfer.stream());
    Results results = {.y = address(*y), .stacks = stacks_among(more)};
    if (!more.empty()) {
      S32 chosen = **more.get<S32>(Glu::kParts);
      results.room = (*more.get<ffi::AnyBuffer>(0))->dimensions()[0];
      results.chosen = {chosen.typed_data(), chosen.element_count()};
    }
    // Had XLA moved the stacks, kernels that are still to run could be using their new memory.
    if (results.stacks != job.stacks) transfer.download({});
    serve(transfer, records<How>(how)->runner(), job, results, by_cost);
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
      .template Ret<S32>()
      .template Ret<S32>()
      .RemainingRets();
}

template <class Binding>
auto finish(Binding binding) {
  return std::move(binding)
      .template Attr<bool>("driver")
      .template Attr<bool>("by_cost")
      .template Attr<Numbers>("how")
      .template Arg<S32>()
      .template Arg<F32>()
      .RemainingArgs()
      .template Ret<F32>()
      .RemainingRets();
}

auto on_stream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<void*>>(); }

}  // namespace

void compute_missed(Runner run, const float* x, ExpertNumbers missed, size_t slots, float* out,
                    const int32_t* places) {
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
  experts(run, x, ids.data(), rows, slots, stack.glu, out, places);
  slots_computed += std::ranges::count_if(ids, [](int32_t id) { return id >= 0; });
}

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
  return guarded([&] { compute_missed(how->runner(), x, {missed, size_t(rows * slots)}, slots, out); })
      .success();
}

STRATA_EXPORT int64_t strata_host_slots_computed() { return slots_computed; }
STRATA_EXPORT int64_t strata_host_experts_uploaded() { return experts_uploaded; }

}  // namespace strata
