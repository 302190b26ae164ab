// The experts that the CPU reads, between their file and RAM: which are present, and the threads that read
// the others.
//
// Where they fit in RAM, they stay in the mapped file, and a read fills the page cache. Otherwise they are
// read into slots. This only moves bytes: residency/expert_ram.py says how many slots there are, what each
// expert is worth, and how far to guess.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "linear.h"
#include "paging.h"

namespace strata {

// A file, and where it is mapped.
struct Source {
  Range mapped;
  std::string name;
  int descriptor = -1;  // it is set before any pool has slots
};

// What a layer's router would choose, as far as that orders the experts.
struct Router {
  Matrix weight;
  const float *bias, *balance;  // of the logits, and of their sigmoids. Either may be null
  int64_t used;
};

class DiskTier {
 public:
  // A read that bypasses the page cache begins and ends on a multiple of this, in the file and in RAM.
  static constexpr int64_t kBlock = 4096;

  // In the order of `Counts` in disk.py.
  enum Counter { kHits, kMisses, kBytes, kWastedBytes, kWaitNs, kEvictions, kRereads, kFailures };

  struct Layer;

  struct Expert {
    enum State { kAbsent, kReading, kPresent };

    Layer* layer;
    int32_t index;
    float worth = 0;  // the least is evicted first. It is negative while a device has the expert
    State state = kAbsent;
    int64_t slot = -1;
    int users = 0, unread_parts = 0;
    bool is_guessed = false, is_read_on_a_guess = false, was_evicted = false;
    std::string failure;  // of its last read
  };

  // Slots of one size. While it has none, its layers' experts stay in the mapped file.
  struct Pool {
    int64_t slot_bytes;
    uint8_t* memory = nullptr;
    int64_t limit = 0;  // how many may be used
    int64_t ahead = 1;  // how many experts may be read before their use
    std::vector<Expert*> slots;
    int64_t touched = 0;  // the slots that have taken memory, which are the first
  };

  struct Layer {
    DiskTier* tier;
    Pool* pool;
    std::array<Stack, Glu::kParts> stacks;
    Router router;
    Layer* next = nullptr;       // whose choice is guessed from this one's input
    std::atomic<int64_t>* uses;  // the rows that each expert has computed
    std::vector<Expert> experts;
    std::vector<Expert*> guesses;
  };

  using Addresses = std::array<const uint8_t*, Glu::kParts>;

  explicit DiskTier(std::atomic<int64_t>* counters) : counters_(counters) {}
  ~DiskTier();

  // These three come before any other call.
  Source& add_source(Source source) { return sources_.emplace_back(std::move(source)); }
  Pool& add_pool(int64_t slot_bytes) { return pools_.emplace_back(Pool{.slot_bytes = slot_bytes}); }
  Layer& add_layer(Layer layer, int64_t count, bool follows);

  // On return, nothing uses the slots past the limit. Once given, `memory` stays the same.
  void resize(Pool& pool, uint8_t* memory, int64_t limit, int64_t ahead);

  // Estimates how much RAM the slots have. Those that the system has swapped out have none.
  int64_t resident_bytes(const Pool& pool);

  // `worth` has a value for each expert, layer by layer. Until the next call, each use adds `of_a_use`.
  void rank(const float* worth, float of_a_use);

  // Has these experts read whenever the disk is idle, into slots that are empty or clearly colder.
  void fill(std::span<const int64_t> numbers);

  std::string last_failure();  // of a read that was needed

  void count(Counter counter, int64_t amount) {
    counters_[counter].fetch_add(amount, std::memory_order_relaxed);
  }

  std::atomic<bool> is_active = false;  // if not, all experts are taken to be present in the mapped file
  std::atomic<int> depth = 0;           // how many of a row's experts in the next layer are guessed

 private:
  friend class Waves;

  struct Read {
    Expert* expert;
    size_t part;
    bool is_counted;  // those of `fill` are no request's
  };

  // All the rest but `serve` and `read` need `mutex_`.
  bool is_present(Expert& expert);
  Addresses addresses(const Expert& expert) const;
  void need(Expert& expert);
  void guess(Layer& layer, std::span<const int32_t> experts);
  void settle_guesses(Layer& layer, bool counts_waste);
  void wake_readers();
  void evict(Expert& expert);
  bool find_slot(Expert& expert, float most_worth);
  void begin_next();
  void serve();
  std::string read(const Read& read);

  std::atomic<int64_t>* const counters_;
  std::deque<Source> sources_;
  std::deque<Pool> pools_;
  std::deque<Layer> layers_;
  std::vector<Expert*> experts_;  // by number

  std::mutex mutex_;
  std::condition_variable has_work_, has_changed_;
  std::deque<Expert*> needed_, guessed_, filling_;  // by priority. One that is no longer wanted is skipped
  std::deque<Read> reads_;                          // of the experts that have begun
  std::vector<std::thread> readers_;
  float worth_of_a_use_ = 0;
  std::string failure_;
  bool is_closed_ = false;
};

}  // namespace strata
