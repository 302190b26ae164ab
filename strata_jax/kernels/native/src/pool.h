// The one pool of helper threads that all stages and engines of a process share.
#pragma once

#include <cstdint>

namespace strata {

// One turn of a loop that waits.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// How many threads a call may use, the caller among them.
struct Budget {
  int pool;   // together with every other busy thread
  int stage;  // on its own

  int threads() const { return pool < stage ? pool : stage; }
};

void run_tasks(Budget budget, int64_t count, void (*task)(const void*, int64_t), const void* context);

// Runs task(0) to task(count - 1). Threads claim tasks one by one, so the caller finishes alone if
// no helper gets a core.
template <class Task>
void parallel_for(Budget budget, int64_t count, const Task& task) {
  run_tasks(budget, count, [](const void* f, int64_t i) { (*static_cast<const Task*>(f))(i); }, &task);
}

// A busy thread holds a core, also between its native calls: a stage that is running, or the thread that
// repacks. A GPU's stage keeps its core while it waits for the card, since it spins.
void count_busy_threads(int change);

// Starts or stops a clock that runs while two or more threads work on one job, and returns its seconds. The
// rest of a step is serial: more cores cannot shorten it.
double time_shared_work(bool on);

}  // namespace strata
