// The host's side of the mailbox, through which a card's running kernels have the CPU compute a window's
// misses. pallas_kernels/mailbox.py has the card's side.
//
// The stage's thread answers while it waits for the window. But any call of the driver can block until
// running kernels have ended, as when it loads a module. So a watchman, which makes none, looks in every
// millisecond.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <mutex>
#include <thread>

#include "bindings.h"
#include "host_experts.h"

namespace strata {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int32_t kPosted = 1, kAnswered = 2;  // the first word
constexpr int kLine = 4, kHeaderLine = 8;
constexpr int kNotReady = 600;       // the driver's code for a stream that still has work
constexpr int kPollsPerQuery = 256;  // a query takes a lock that the other stages' launches need

// The live rows, and then `Layout` in mailbox.py.
struct Header {
  int32_t rows, used, width;
  int32_t numbers, inputs, outputs;  // the lines at which they begin
};

class Mailbox {
 public:
  Mailbox(int32_t* words, How how) : words_(words), how_(how), watchman_([this] { watch(); }) {}

  ~Mailbox() {
    is_closed_ = true;
    watchman_.join();
  }

  // Answers until the driver's `query` says that the stream is done or has failed, and returns its code.
  int attend(int (*query)(void*), void* stream) {
    is_attended_ = true;
    int status;
    do {
      for (int poll = 0; poll < kPollsPerQuery; ++poll) {
        if (!answer()) relax();
      }
      std::this_thread::yield();
    } while ((status = query(stream)) == kNotReady);
    last_used_ = Clock::now();
    is_attended_ = false;
    return status;
  }

 private:
  // Returns whether a request was waiting.
  bool answer() {
    auto state = [&] { return __atomic_load_n(words_, __ATOMIC_ACQUIRE); };
    if (state() != kPosted) return false;
    const std::unique_lock lock(answering_, std::try_to_lock);
    if (!lock || state() != kPosted) return false;
    const Header& header = *reinterpret_cast<const Header*>(words_ + kLine * kHeaderLine);
    const ExpertNumbers missed(words_ + kLine * header.numbers, header.rows * header.used);
    float* out = reinterpret_cast<float*>(words_ + kLine * header.outputs);
    try {
      compute_missed(how_.runner(), reinterpret_cast<const float*>(words_ + kLine * header.inputs), missed,
                     header.used, out);
    } catch (const std::exception&) {  // the card must not wait for ever, and the request fails on its logits
      std::fill_n(out, missed.size() * header.width, NAN);
    }
    __atomic_store_n(words_, kAnswered, __ATOMIC_RELEASE);
    return true;
  }

  void watch() {
    for (Clock::time_point answered; !is_closed_;) {
      if (answer()) last_used_ = answered = Clock::now();
      if (!is_attended_ && Clock::now() - answered < 2ms) {  // the next layer's will follow
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(Clock::now() - last_used_.load() < 1s ? 1ms : 20ms);
      }
    }
  }

  int32_t* const words_;
  const How how_;
  std::mutex answering_;
  std::atomic<bool> is_attended_ = false, is_closed_ = false;
  std::atomic<Clock::time_point> last_used_ = Clock::time_point();
  std::thread watchman_;
};

}  // namespace

STRATA_EXPORT void* strata_open_mailbox(int32_t* words, const How* how) { return new Mailbox(words, *how); }

STRATA_EXPORT int strata_attend_mailbox(void* mailbox, int (*query)(void*), void* stream) {
  return static_cast<Mailbox*>(mailbox)->attend(query, stream);
}

STRATA_EXPORT void strata_close_mailbox(void* mailbox) { delete static_cast<Mailbox*>(mailbox); }

}  // namespace strata
