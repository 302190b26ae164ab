#include "paging.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <span>
#include <thread>
#include <vector>

#include "kernels.h"

namespace strata {
namespace {

// Linux cuts one piece of advice down to the disk's read-ahead, which is usually this much.
constexpr int64_t kAdviceBytes = 128 << 10;
constexpr int kPopulateRead = 22;  // Linux 5.14's, which older headers lack
constexpr int kThreads = 4;        // one cannot fill the page cache as fast as an NVMe drive reads

const int64_t page_size = sysconf(_SC_PAGESIZE);

int advise(Range pages, int advice) { return madvise(const_cast<uint8_t*>(pages.data), pages.size, advice); }

void ask_for(Range pages) {
  for (int64_t at = 0; at < pages.size; at += kAdviceBytes) {
    advise({pages.data + at, std::min(kAdviceBytes, pages.size - at)}, MADV_WILLNEED);
  }
}

// Reads a range in huge pages, which take a thirtieth of the CPU time, and may reach past its ends. The
// advice goes to a second mapping, or every later fault would read as much.
void read_in_huge_pages([[maybe_unused]] Range pages) {
#ifdef __linux__
  void* second = mremap(const_cast<uint8_t*>(pages.data), 0, pages.size, MREMAP_MAYMOVE);
  if (second == MAP_FAILED) return;
  const Range own = {static_cast<const uint8_t*>(second), pages.size};
  if (!advise(own, MADV_HUGEPAGE)) advise(own, kPopulateRead);
  munmap(second, pages.size);
#endif
}

// Systems differ in the type of the flags.
template <class Address, class Flag>
int64_t count_absent(int (*probe)(Address, size_t, Flag*), Range pages) {
  std::vector<Flag> flags(pages.size / page_size);
  if (probe(const_cast<uint8_t*>(pages.data), pages.size, flags.data())) return 0;
  return std::ranges::count_if(flags, [](Flag flag) { return !(flag & 1); });
}

}  // namespace

Range Range::aligned(int64_t unit) const {
  const int64_t before = reinterpret_cast<uintptr_t>(data) % unit;
  return {data - before, round_up(before + size, unit)};
}

int64_t absent_bytes(Range range) { return page_size * count_absent(mincore, range.aligned(page_size)); }

int page_in(Range range) {
  const Range pages = range.aligned(page_size);
  ask_for(pages);
#ifdef __linux__
  // Unlike a touch of each page, this reports a failure, and raises no SIGBUS.
  if (advise(pages, kPopulateRead) && errno == EFAULT) return EIO;
#endif
  return 0;
}

// Starts to read the rows of a table that begin at these addresses.
STRATA_EXPORT void strata_ask_for_rows(const uint8_t* const* rows, int64_t count, int64_t row_bytes) {
  for (const uint8_t* row : std::span(rows, count)) ask_for(Range{row, row_bytes}.aligned(page_size));
}

STRATA_EXPORT bool strata_is_any_absent(const uint8_t* const* bytes, int64_t count) {
  return std::any_of(bytes, bytes + count, [](const uint8_t* byte) { return absent_bytes({byte, 1}); });
}

// Pages in the ranges in their order, until `stop` is set. Whoever uses one that failed will hear of it.
STRATA_EXPORT void strata_page_in(const Range* ranges, int64_t count, const std::atomic<bool>* stop) {
  std::atomic<int64_t> next = 0;
  std::vector<std::thread> helpers;
  auto work = [&](auto on_absent) {
    for (int64_t i; !*stop && (i = next++) < count;) {
      if (!absent_bytes(ranges[i])) continue;
      on_absent();
      read_in_huge_pages(ranges[i].aligned(page_size));
      page_in(ranges[i]);
    }
  };
  work([&] {  // a file that is in RAM already starts no thread
    while (helpers.size() + 1 < kThreads) helpers.emplace_back(work, [] {});
  });
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace strata
