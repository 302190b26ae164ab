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
}  // namespace

extern "C" {
int copies = 0;
int fault = 0;  // 1: copies to the device fail; 2: they deliver zeros

int cuStreamGetCtx(void*, void** context) { return *context = &copies, 0; }
int cuCtxPushCurrent_v2(void*) { return ++contexts, 0; }
int cuCtxPopCurrent_v2(void**) { return --contexts, 0; }

int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, void*) {
  if (contexts != 1) return 201;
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
  for (const Copy& copy : queued) std::memcpy(copy.to, copy.from, copy.bytes);
  queued.clear();
  return 0;
}
}
