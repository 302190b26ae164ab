// Stands in for libcuda, and is as late as a card may be: queued work runs only once something waits for it.
//
// - The null stream is XLA's. Its kernels, which here run on the CPU between two handlers, wait for it.
// - A copy to the host spoils its target at once, and arrives when the host has waited for it.
// - A copy to the device reads pinned memory when it runs. It is an error to change that memory before the
//   host has waited for the copy, even if it happens to have run.
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

extern "C" {
int card = 0;                 // whose context XLA's stream has
int fail_in = 0;              // the call that counts this down to zero fails
int spoiled_stream = 0;       // copies to the device deliver zeros on XLA's stream (1), or on any other (2)
int contexts = 0;             // pushed and not popped, on all threads
int upload_microseconds = 0;  // that each copy on another stream takes
size_t pinned_bytes = 0;
}

namespace {

enum Status { kSuccess = 0, kNoContext = 201, kWrongContext = 400, kFault = 700, kRace = 999 };

struct Stream;

// The first `count` steps of a stream.
struct Mark {
  Stream* stream = nullptr;
  size_t count = 0;
};

// A copy.
struct Step {
  char* to = nullptr;
  const char* from = nullptr;
  size_t bytes = 0;
  bool to_host = false;
  std::string data;  // what `from` held: on the device when the step ran, on the host when it was queued
};

struct Stream {
  Stream* context = this;  // a card's context is XLA's stream on it
  std::deque<Step> steps;
  size_t ran = 0, seen = 0;  // how many steps have run, and how many the host has waited for

  Mark end() { return {this, steps.size()}; }
};

struct Event {
  Stream* context;
  bool blocking;
  Mark mark;
};

std::mutex mutex;
std::map<int, Stream> cards;
std::deque<Stream> other_streams;
std::map<const char*, size_t> pinned;
std::string trace;
thread_local Stream* current = nullptr;

void run(Mark mark) {
  for (Stream* stream = mark.stream; stream && stream->ran < mark.count; ++stream->ran) {
    Step& step = stream->steps[stream->ran];
    if (step.to_host) {
      step.data.assign(step.from, step.bytes);
    } else if (spoiled_stream == (stream == stream->context ? 1 : 2)) {
      std::memset(step.to, 0, step.bytes);
    } else {
      std::memcpy(step.to, step.from, step.bytes);
    }
  }
}

Status wait_for(Mark mark) {
  run(mark);
  Status status = kSuccess;
  for (Stream* stream = mark.stream; stream && stream->seen < mark.count; ++stream->seen) {
    Step step = std::move(stream->steps[stream->seen]);
    if (step.to_host) {
      std::memcpy(step.to, step.data.data(), step.bytes);
    } else if (std::memcmp(step.from, step.data.data(), step.bytes)) {
      status = kRace;
    }
  }
  return status;
}

bool is_pinned(const char* memory, size_t bytes) {
  auto next = pinned.upper_bound(memory);
  return next != pinned.begin() && memory + bytes <= std::prev(next)->first + std::prev(next)->second;
}

bool fails() { return fail_in > 0 && --fail_in == 0; }

// What all calls within a context share. In the trace, a 2 marks a stream other than XLA's.
template <class Work>
int call(const std::string& name, Stream* stream, Work work) {
  std::lock_guard<std::mutex> lock(mutex);
  if (!current) return kNoContext;
  if (stream && stream->context != current) return kWrongContext;
  if (fails()) return kFault;
  trace += name + (stream && stream != current ? "2 " : " ");
  return work(stream ? *stream : *current);
}

}  // namespace

extern "C" {

// The calls since the last time, valid until the next.
const char* take_trace() {
  static std::string taken;
  std::lock_guard<std::mutex> lock(mutex);
  taken = std::exchange(trace, "");
  return taken.c_str();
}

// Steps that XLA knows nothing of, and that may still write to its buffers.
int stray_steps() {
  std::lock_guard<std::mutex> lock(mutex);
  int count = 0;
  for (const Stream& stream : other_streams) count += stream.steps.size() - stream.ran;
  return count;
}

int cuStreamGetCtx(Stream* stream, Stream** context) {
  std::lock_guard<std::mutex> lock(mutex);
  if (fails()) return kFault;
  *context = stream ? stream->context : &cards[card];
  return kSuccess;
}

int cuCtxPushCurrent_v2(Stream* context) {
  std::lock_guard<std::mutex> lock(mutex);
  if (fails()) return kFault;
  current = context;
  ++contexts;
  return kSuccess;
}

int cuCtxPopCurrent_v2(Stream** context) {
  std::lock_guard<std::mutex> lock(mutex);
  *context = std::exchange(current, nullptr);
  --contexts;
  trace += "kernels ";
  run((*context)->end());
  return kSuccess;
}

int cuMemHostAlloc(char** memory, size_t bytes, unsigned) {
  return call("pin", nullptr, [&](Stream&) {
    *memory = new char[bytes];
    pinned[*memory] = bytes;
    pinned_bytes += bytes;
    return kSuccess;
  });
}

int cuStreamCreate(Stream** stream, unsigned) {
  return call("new-stream", nullptr, [&](Stream& context) {
    *stream = &other_streams.emplace_back();
    (*stream)->context = &context;
    return kSuccess;
  });
}

int cuEventCreate(Event** event, unsigned flags) {
  return call("new-event", nullptr, [&](Stream& context) {
    *event = new Event{.context = &context, .blocking = (flags & 1) != 0};
    return kSuccess;
  });
}

int cuEventRecord(Event* event, Stream* stream) {
  return call("record", stream, [&](Stream& on) {
    if (event->context != on.context) return kWrongContext;
    event->mark = on.end();
    return kSuccess;
  });
}

int cuEventSynchronize(Event* event) {
  return call(event->blocking ? "sleep" : "spin", event->mark.stream,
              [&](Stream&) { return wait_for(event->mark); });
}

int cuStreamSynchronize(Stream* stream) {
  return call("spin", stream, [&](Stream& on) { return wait_for(on.end()); });
}

// With pageable memory, either copy makes the caller wait for the stream.

int cuMemcpyDtoHAsync_v2(char* to, const char* from, size_t bytes, Stream* stream) {
  return call("down", stream, [&](Stream& on) {
    std::memset(to, 0x7f, bytes);
    on.steps.push_back({.to = to, .from = from, .bytes = bytes, .to_host = true});
    if (is_pinned(to, bytes)) return kSuccess;
    trace += "spin ";
    return wait_for(on.end());
  });
}

int cuMemcpyHtoDAsync_v2(char* to, const char* from, size_t bytes, Stream* stream) {
  if (stream) usleep(upload_microseconds);
  return call("up", stream, [&](Stream& on) {
    on.steps.push_back({.to = to, .from = from, .bytes = bytes, .data = std::string(from, bytes)});
    if (is_pinned(from, bytes)) return kSuccess;
    trace += "spin ";
    return wait_for(on.end());
  });
}

}  // extern "C"
