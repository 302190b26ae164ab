// Which of a chunk's missed experts cross the bus, and which the CPU computes meanwhile.
//
// Both give the same bits, so this goes by the clock.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

namespace strata {

// Seconds for a unit of work, as lately measured. Unmeasured, it goes back to the guess, and so is tried
// again.
class Pace {
 public:
  explicit Pace(double guess) : guess_(guess) {}

  double seconds() const { return (seconds_ + kGuessWork * guess_) / (work_ + kGuessWork); }

  void note(double work, double seconds) {
    work_ = kKept * work_ + work;
    seconds_ = kKept * seconds_ + seconds;
  }

 private:
  static constexpr double kKept = 0.5, kGuessWork = 1 << 16;

  double guess_, work_ = 0, seconds_ = 0;
};

// One layer's. Work is counted in the bytes of experts: on the CPU, once for each row and for kReadingRows
// more.
struct MissCosts {
  static constexpr int64_t kReadingRows = 4;  // to read and decode an expert takes about as long as these

  Pace bus{1 / 8e9}, cpu{1 / 200e9};

  // How many of the experts, with these rows and the busiest first, to upload so that both sides end soonest.
  size_t uploads(std::span<const int64_t> rows, size_t room) const {
    double left = 0;
    for (int64_t own : rows) left += cpu.seconds() * (own + kReadingRows);
    size_t count = 0;
    for (; count < std::min(rows.size(), room) && (count + 1) * bus.seconds() < left; ++count) {
      left -= cpu.seconds() * (rows[count] + kReadingRows);
    }
    return count;
  }
};

}  // namespace strata
