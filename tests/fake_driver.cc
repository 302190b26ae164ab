// Stands in for libcuda. A copy to the host only arrives at the next synchronize, as it may on a card.
#include <cstring>
#include <vector>

namespace {
struct Copy {
  void* to;
  const void* from;
  size_t bytes;
};
thread_local std::vector<Copy> queued;
thread_local int contexts = 0;
thread_local bool working = false;  // as a card is when a handler begins
struct Event {
  bool blocking, recorded;
};
}  // namespace

extern "C" {
int copies = 0;
int fault = 0;   // 1: copies to the device fail; 2: they deliver zeros
int spins = 0;   // waits for the card's own work that would keep a core busy
int events = 0;  // that exist

int cuStreamGetCtx(void*, void** context) {
  *context = &copies;
  return 0;
}

int cuCtxPushCurrent_v2(void*) {
  ++contexts;
  working = true;
  return 0;
}

int cuCtxPopCurrent_v2(void**) {
  --contexts;
  return 0;
}

int cuEventCreate(Event** event, unsigned flags) {
  *event = new Event{(flags & 1) != 0, false};
  ++events;
  return 0;
}

int cuEventRecord(Event* event, void*) {
  event->recorded = true;
  return 0;
}

int cuEventSynchronize(Event* event) {
  spins += working && !event->blocking;
  working = working && !event->recorded;
  return 0;
}

int cuEventDestroy_v2(Event* event) {
  delete event;
  --events;
  return 0;
}

int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, void*) {
  if (contexts != 1) return 201;
  spins += working;
  queued.push_back({to, from, bytes});
  return 0;
}

int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, void*) {
  if (contexts != 1 || fault == 1) return 700;
  ++copies;
  fault == 2 ? std::memset(to, 0, bytes) : std::memcpy(to, from, bytes);
  return 0;
}

int cuStreamSynchronize(void*) {
  spins += working;
  for (const Copy& copy : queued) std::memcpy(copy.to, copy.from, copy.bytes);
  queued.clear();
  return 0;
}
}
