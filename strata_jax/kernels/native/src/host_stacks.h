// Every host expert of the process has a number, so that the numbers which a device sends are all that it
// takes to find the weights. A program then holds no address, and serves any layer and any engine.
#pragma once

#include <map>
#include <mutex>
#include <stdexcept>

#include "linear.h"
#include "miss_costs.h"

namespace strata {

// One layer's experts, numbered from `first` on. Python keeps the memory alive while programs name them.
struct HostStack {
  int64_t first, count;
  Glu glu;
  mutable MissCosts costs;  // only its stage's thread uses them

  int32_t expert(int64_t number) const {
    if (number < first || number >= first + count) throw std::out_of_range("no such expert");
    return number - first;
  }
};

class HostStacks {
 public:
  // Returns the first expert's number.
  int64_t add(const Glu& glu, int64_t count) {
    std::lock_guard lock(mutex_);
    const int64_t first = next_;
    next_ += count;
    by_end_.emplace(next_, HostStack{.first = first, .count = count, .glu = glu});
    return first;
  }

  const HostStack& holding(int64_t number) {
    std::lock_guard lock(mutex_);
    auto found = by_end_.upper_bound(number);
    if (found == by_end_.end()) throw std::out_of_range("no such expert");
    return found->second;
  }

 private:
  std::mutex mutex_;
  std::map<int64_t, HostStack> by_end_;
  int64_t next_ = 0;
};

}  // namespace strata
