// A layer's chosen experts, as they come to be in RAM: those that are present are used while the others are
// read.
#pragma once

#include <shared_mutex>

#include "disk_tier.h"

namespace strata {

class Waves {
 public:
  struct Arrival {
    size_t choice;  // in the order of `choose`
    DiskTier::Addresses data;
  };

  // The experts are found by the address of their first gate. Any that no tier has are present where they
  // lie.
  // Hits, waits and failures count only if a step depends on them.
  explicit Waves(const std::array<Stack, Glu::kParts>& stacks, bool is_for_a_step = true);
  Waves(const Waves&) = delete;
  ~Waves();

  // Guesses the next layer's experts from this one's input. They are read once the chosen ones have begun.
  void look_ahead(Runner run, const float* x, int64_t rows);

  // `rows` is how many have chosen it. One that has a repacked copy needs no read.
  void choose(int32_t expert, int64_t rows, bool has_copy = false);

  // Lets go of the last wave, and waits for another. It is empty at the end. Throws if a read has failed.
  std::span<const Arrival> next();

 private:
  struct Choice {
    int32_t expert;
    bool has_copy;
  };

  DiskTier::Expert& expert_of(size_t choice) const { return layer_->experts[choices_[choice].expert]; }
  Arrival in_place(size_t choice) const;
  void count(DiskTier::Counter counter, int64_t amount) const;
  void start();
  void release(size_t choice);
  void gather(std::unique_lock<std::mutex>& lock);

  std::shared_lock<std::shared_mutex> registry_lock_;  // no tier closes meanwhile
  const std::array<Stack, Glu::kParts>& stacks_;
  const bool is_for_a_step_;
  DiskTier::Layer* layer_ = nullptr;
  bool is_active_ = false, has_started_ = false;
  int64_t rows_ = -1;  // of `look_ahead`
  std::vector<int32_t> guesses_;
  std::vector<Choice> choices_;
  std::vector<size_t> present_, unasked_, asked_;  // the choices that are still to come
  std::vector<Arrival> wave_;
};

}  // namespace strata
