#include "pool.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "kernels.h"

namespace strata {
namespace {

using Clock = std::chrono::steady_clock;

// Far longer than the gap between two decode steps, which is a millisecond once a step has emptied the
// caches. The system may wake a helper on its caller's core, and then takes several milliseconds to move it.
constexpr auto kSpinTime = std::chrono::milliseconds(5);
constexpr int kSlots = 16;          // jobs at one time; one more runs on its caller alone
constexpr int kSpinsPerCheck = 64;  // the clock costs far more than a spin
// A caller waits for its helpers for about as long as a task takes, and then in naps.
constexpr int kSpinsBeforeNap = 20000;
constexpr auto kNap = std::chrono::microseconds(20);

std::atomic<bool> is_timing = false;
std::atomic<Clock::rep> shared_ticks = 0;

struct Job {
  void (*task)(const void*, int64_t);
  const void* context;
  int64_t count;
  std::fenv_t environment;  // XLA flushes denormals, and a helper must round as the caller does
  std::atomic<int> seats;
  alignas(kCacheLine) std::atomic<int64_t> next{0};
  std::atomic<int> working{0};  // counted only while the clock is on

  void work() {
    const bool is_timed = is_timing.load(std::memory_order_relaxed);
    if (is_timed && ++working == 2) shared_ticks -= Clock::now().time_since_epoch().count();
    for (int64_t i; (i = next.fetch_add(1, std::memory_order_relaxed)) < count;) task(context, i);
    if (is_timed && working-- == 2) shared_ticks += Clock::now().time_since_epoch().count();
  }
};

// A job lives on its caller's stack: the caller withdraws it, then waits until it has no visitors.
struct alignas(kCacheLine) Slot {
  std::atomic<Job*> job{nullptr};
  std::atomic<int> visitors{0};
};

class Pool {
 public:
  void run(Budget budget, int64_t count, void (*task)(const void*, int64_t), const void* context) {
    int spare = budget.pool - std::max(1, busy.load(std::memory_order_relaxed));
    int seats = int(std::min<int64_t>({spare, budget.stage - 1, count - 1}));
    Job job{.task = task, .context = context, .count = count, .seats = seats};
    Slot* slot = seats > 0 ? publish(job, budget.pool, spare) : nullptr;
    job.work();
    if (!slot) return;
    slot->job = nullptr;
    for (int spins = 0; slot->visitors; ++spins) {
      // A helper that lost its core in the middle of a task can have this one.
      if (spins < kSpinsBeforeNap) {
        relax();
      } else {
        std::this_thread::sleep_for(kNap);
      }
    }
  }

  std::atomic<int> busy{0};

 private:
  Slot* publish(Job& job, int threads, int spare) {
    if (threads_ != threads) threads_ = threads;  // a store would take the line from the spinning helpers
    std::fegetenv(&job.environment);
    for (Slot& slot : slots_) {
      Job* empty = nullptr;
      if (!slot.job.compare_exchange_strong(empty, &job)) continue;
      ++published_;
      if (awake_ < spare) wake(spare);
      return &slot;
    }
    return nullptr;
  }

  void wake(int wanted) {
    std::lock_guard lock(mutex_);
    for (; awake_ < wanted; ++awake_) {
      if (asleep_ == 0) {
        std::thread([this] { help(); }).detach();
      } else {
        --asleep_;
        ++wakeups_;
        wakeup_.notify_one();
      }
    }
  }

  // Whether threads have become busy since the helpers were woken, and need some of their cores.
  bool is_crowded() const { return awake_ + std::max(1, busy.load()) > threads_; }

  void visit(Slot& slot) {
    if (!slot.job.load(std::memory_order_relaxed) || is_crowded()) return;
    ++slot.visitors;
    if (Job* job = slot.job; job && job->seats-- > 0) {
      std::fesetenv(&job->environment);
      job->work();
    }
    --slot.visitors;
  }

  // Spins until a job after the first `seen` is published. Returns false if the helper should sleep instead.
  bool await_job(uint64_t seen) {
    auto deadline = Clock::now() + kSpinTime;
    for (int spins = 1; published_ == seen; ++spins) {
      relax();
      if (spins % kSpinsPerCheck) continue;
      if (is_crowded() || Clock::now() > deadline) return false;
      std::this_thread::yield();
    }
    return true;
  }

  [[noreturn]] void help() {
    for (;;) {
      uint64_t seen = published_;
      for (Slot& slot : slots_) visit(slot);
      if (is_crowded() || !await_job(seen)) sleep();
    }
  }

  void sleep() {
    std::unique_lock lock(mutex_);
    --awake_;
    ++asleep_;
    wakeup_.wait(lock, [this] { return wakeups_ > 0; });
    --wakeups_;
  }

  Slot slots_[kSlots];
  alignas(kCacheLine) std::atomic<uint64_t> published_{0};
  alignas(kCacheLine) std::atomic<int> awake_{0};
  std::atomic<int> threads_{0};  // the latest job's budget for the whole pool
  int asleep_ = 0, wakeups_ = 0;
  std::mutex mutex_;
  std::condition_variable wakeup_;
};

Pool& pool() {
  static Pool* instance = new Pool;  // never destroyed: helpers may be asleep in it at exit
  return *instance;
}

}  // namespace

void run_tasks(Budget budget, int64_t count, void (*task)(const void*, int64_t), const void* context) {
  pool().run(budget, count, task, context);
}

void count_busy_threads(int change) { pool().busy += change; }

double time_shared_work(bool on) {
  is_timing = on;
  return std::chrono::duration<double>(Clock::duration(shared_ticks.load())).count();
}

}  // namespace strata
