#include "waves.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <numeric>
#include <stdexcept>
#include <unordered_map>
#include <utility>

#include "bindings.h"

namespace strata {
namespace {

using Expert = DiskTier::Expert;

// A call with more rows takes most experts, so it reads ahead for every slot of a row, and not `depth`.
constexpr int64_t kFewRows = 8;
constexpr int64_t kMostRowsGuessed = 64;  // more would cost time, and name the same experts
constexpr int64_t kMostAsked = 32;        // experts that wait for a product. They keep any disk busy

struct Registry {
  std::shared_mutex mutex;
  std::unordered_map<const uint8_t*, DiskTier::Layer*> layers;
};

Registry& registry() {
  static Registry* instance = new Registry;  // never destroyed: a thread may be in a product at exit
  return *instance;
}

bool are_alike(const Stack& a, const Stack& b) {
  return a.first.data == b.first.data && a.stride == b.stride && a.bytes() == b.bytes();
}

// The experts that a router would give these rows, the likeliest first.
std::vector<int32_t> likely_experts(Runner run, const Router& router, const float* x, int64_t rows,
                                    int64_t depth) {
  const int64_t count = router.weight.rows;
  std::vector<float> scores(rows * count);
  float* out = scores.data();
  dense(run, x, rows, {&router.weight, 1}, &out);
  std::vector<int32_t> votes(count), order(count);
  std::iota(order.begin(), order.end(), 0);
  for (float* row = out; row < out + rows * count; row += count) {
    for (int64_t e = 0; e < count; ++e) {
      if (router.bias) row[e] += router.bias[e];
      if (router.balance) row[e] = 1 / (1 + std::exp(-row[e])) + router.balance[e];
      if (std::isnan(row[e])) row[e] = -INFINITY;
    }
    std::ranges::partial_sort(order, order.begin() + depth, std::greater(),
                              [&](int32_t e) { return row[e]; });
    for (int64_t rank = 0; rank < depth; ++rank) votes[order[rank]] += depth - rank;
  }
  std::erase_if(order, [&](int32_t e) { return !votes[e]; });
  std::ranges::sort(order, std::greater(), [&](int32_t e) { return votes[e]; });
  return order;
}

}  // namespace

Waves::Waves(const std::array<Stack, Glu::kParts>& stacks, bool is_for_a_step)
    : registry_lock_(registry().mutex), stacks_(stacks), is_for_a_step_(is_for_a_step) {
  choices_.reserve(kMostAsked);
  const auto found = registry().layers.find(stacks[Glu::kGate].first.data);
  // Two engines may share a gate, and not the matrices that go with it.
  if (found == registry().layers.end() || !std::ranges::equal(stacks, found->second->stacks, are_alike))
    return;
  layer_ = found->second;
  is_active_ = layer_->tier->is_active;
}

Waves::~Waves() {
  if (!is_active_ || !has_started_) return;
  std::lock_guard lock(layer_->tier->mutex_);
  for (const Arrival& arrival : wave_) release(arrival.choice);
  for (const std::vector<size_t>* choices : {&present_, &asked_}) {
    for (size_t choice : *choices) release(choice);
  }
}

void Waves::look_ahead(Runner run, const float* x, int64_t rows) {
  rows_ = rows;
  if (!is_active_ || !layer_->next || !rows) return;
  const Router& router = layer_->next->router;
  const int64_t depth = rows > kFewRows ? router.used : std::min<int64_t>(router.used, layer_->tier->depth);
  if (depth) guesses_ = likely_experts(run, router, x, std::min(rows, kMostRowsGuessed), depth);
}

void Waves::choose(int32_t expert, int64_t rows, bool has_copy) {
  choices_.push_back({expert, has_copy});
  if (layer_) layer_->uses[expert].fetch_add(rows, std::memory_order_relaxed);
}

void Waves::count(DiskTier::Counter counter, int64_t amount) const {
  if (layer_ && is_for_a_step_) layer_->tier->count(counter, amount);
}

Waves::Arrival Waves::in_place(size_t choice) const {
  Arrival arrival = {.choice = choice};
  for (size_t part = 0; part < Glu::kParts; ++part)
    arrival.data[part] = stacks_[part][choices_[choice].expert].data;
  return arrival;
}

// An expert that is still to be asked for has no user, or it could come by another way and keep a slot from
// those that are waited for.
void Waves::start() {
  DiskTier& tier = *layer_->tier;
  for (size_t choice = choices_.size(); choice--;) {  // they are taken from the back
    Expert& expert = expert_of(choice);
    if (rows_ >= 0 && rows_ <= kFewRows) expert.worth += tier.worth_of_a_use_;
    const bool is_present = choices_[choice].has_copy || tier.is_present(expert);
    count(is_present && !expert.is_read_on_a_guess ? DiskTier::kHits : DiskTier::kMisses, 1);
    expert.is_read_on_a_guess = false;
    const bool has_begun = is_present || expert.state == Expert::kReading;
    expert.users += has_begun;
    (is_present ? present_ : has_begun ? asked_ : unasked_).push_back(choice);
  }
  // The first to be used are the first whose slots can be taken.
  if (!unasked_.empty())
    std::ranges::sort(present_, std::greater(), [&](size_t c) { return expert_of(c).worth; });
  if (rows_ >= 0) tier.settle_guesses(*layer_, rows_ <= kFewRows);
}

void Waves::release(size_t choice) {
  if (--expert_of(choice).users) return;
  layer_->tier->has_changed_.notify_all();
  if (!layer_->tier->needed_.empty()) layer_->tier->has_work_.notify_one();
}

std::span<const Waves::Arrival> Waves::next() {
  const bool is_first = !std::exchange(has_started_, true);
  wave_.reserve(choices_.size());
  if (!is_active_) {
    wave_.clear();
    for (size_t choice = 0; is_first && choice < choices_.size(); ++choice) wave_.push_back(in_place(choice));
    if (is_first) count(DiskTier::kHits, choices_.size());
    return wave_;
  }
  DiskTier& tier = *layer_->tier;
  std::unique_lock lock(tier.mutex_);
  for (const Arrival& arrival : wave_) release(arrival.choice);
  wave_.clear();
  if (is_first) start();
  for (; !unasked_.empty() && std::ssize(asked_) < std::min(kMostAsked, layer_->pool->ahead);
       unasked_.pop_back()) {
    tier.need(expert_of(asked_.emplace_back(unasked_.back())));
  }
  if (unasked_.empty() && !guesses_.empty()) tier.guess(*layer_->next, std::exchange(guesses_, {}));
  tier.wake_readers();
  gather(lock);
  return wave_;
}

// What has just been read goes first, since more is asked for only as that is used. Those that were present
// fill the gaps.
void Waves::gather(std::unique_lock<std::mutex>& lock) {
  DiskTier& tier = *layer_->tier;
  const size_t most = unasked_.empty() ? choices_.size() : divide_up(asked_.size(), 2);
  auto take = [&](size_t choice) {
    wave_.push_back(choices_[choice].has_copy ? in_place(choice)
                                              : Arrival{choice, tier.addresses(expert_of(choice))});
  };
  for (;;) {
    for (size_t choice : asked_) {
      const Expert& expert = expert_of(choice);
      if (expert.state != Expert::kAbsent || expert.failure.empty()) continue;
      tier.failure_ = expert.failure;
      count(DiskTier::kFailures, 1);
      throw std::runtime_error(expert.failure);
    }
    std::erase_if(asked_, [&](size_t choice) {
      if (wave_.size() == most || expert_of(choice).state != Expert::kPresent) return false;
      take(choice);
      return true;
    });
    if (wave_.empty() || unasked_.empty()) {
      for (; !present_.empty() && wave_.size() < most; present_.pop_back()) take(present_.back());
    }
    if (!wave_.empty() || asked_.empty()) return;
    const auto began = std::chrono::steady_clock::now();
    tier.has_changed_.wait(lock);
    count(DiskTier::kWaitNs, std::chrono::nanoseconds(std::chrono::steady_clock::now() - began).count());
  }
}

// For disk.py, whose methods say what these do.

STRATA_EXPORT DiskTier* strata_open_tier(std::atomic<int64_t>* counters) { return new DiskTier(counters); }

STRATA_EXPORT Source* strata_add_source(DiskTier* tier, const uint8_t* data, int64_t size, const char* name) {
  return &tier->add_source({.mapped = {data, size}, .name = name});
}

STRATA_EXPORT void strata_open_source(Source* source, int descriptor) { source->descriptor = descriptor; }

STRATA_EXPORT DiskTier::Pool* strata_add_pool(DiskTier* tier, int64_t slot_bytes) {
  return &tier->add_pool(slot_bytes);
}

// `layouts` has the three stacks and the router, and `data` the addresses of those, its bias and its balance.
STRATA_EXPORT void strata_add_layer(DiskTier* tier, DiskTier::Pool* pool, const Layout* layouts,
                                    const float* const* data, std::atomic<int64_t>* uses, int64_t used,
                                    bool follows) {
  constexpr size_t kRouter = Glu::kParts;
  DiskTier::Layer layer = {.tier = tier, .pool = pool, .uses = uses};
  for (size_t part = 0; part < Glu::kParts; ++part) layer.stacks[part] = layouts[part].at(data[part]);
  layer.router = {layouts[kRouter].at(data[kRouter]).first, data[kRouter + 1], data[kRouter + 2], used};
  std::lock_guard lock(registry().mutex);
  DiskTier::Layer& added = tier->add_layer(layer, layer.router.weight.rows, follows);
  registry().layers[added.stacks[Glu::kGate].first.data] = &added;
}

STRATA_EXPORT void strata_resize_pool(DiskTier* tier, DiskTier::Pool* pool, uint8_t* memory, int64_t limit,
                                      int64_t ahead) {
  tier->resize(*pool, memory, limit, ahead);
}

STRATA_EXPORT int64_t strata_pool_bytes(DiskTier* tier, const DiskTier::Pool* pool) {
  return tier->resident_bytes(*pool);
}

STRATA_EXPORT void strata_rank_experts(DiskTier* tier, const float* worth, float of_a_use) {
  tier->rank(worth, of_a_use);
}

STRATA_EXPORT void strata_fill_slots(DiskTier* tier, const int64_t* numbers, int64_t count) {
  tier->fill({numbers, size_t(count)});
}

STRATA_EXPORT void strata_steer_tier(DiskTier* tier, bool is_active, int depth) {
  tier->is_active = is_active;
  tier->depth = depth;
}

STRATA_EXPORT int64_t strata_last_failure(DiskTier* tier, char* out, int64_t room) {
  return tier->last_failure().copy(out, room);
}

STRATA_EXPORT void strata_close_tier(DiskTier* tier) {
  {
    std::lock_guard lock(registry().mutex);
    std::erase_if(registry().layers, [&](const auto& item) { return item.second->tier == tier; });
  }
  delete tier;
}

// Copies one expert's matrices out, for a swap. Returns whether they could be read.
STRATA_EXPORT bool strata_copy_expert(const Layout* layouts, const void* const* data, int32_t expert,
                                      uint8_t* const* out) {
  std::array<Stack, Glu::kParts> stacks;
  for (size_t part = 0; part < Glu::kParts; ++part) stacks[part] = layouts[part].at(data[part]);
  return guarded([&] {
           Waves waves(stacks, /*is_for_a_step=*/false);
           waves.choose(expert, 0);
           const DiskTier::Addresses found = waves.next()[0].data;
           for (size_t part = 0; part < Glu::kParts; ++part)
             std::memcpy(out[part], found[part], stacks[part].bytes());
         })
      .success();
}

}  // namespace strata
