#include "disk_tier.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <system_error>
#include <utility>

namespace strata {
namespace {

// Each reads one matrix, which is many commands to a drive. With more, the first expert would come later.
constexpr size_t kReaders = 8;
constexpr int64_t kSamples = 64;     // of a pool's slots
constexpr float kWorthOfAGuess = 2;  // more than any chance

Range in_file(const DiskTier::Expert& expert, size_t part) {
  const Stack& stack = expert.layer->stacks[part];
  return {stack[expert.index].data, stack.bytes()};
}

int64_t bytes_of(const DiskTier::Expert& expert) {
  int64_t bytes = 0;
  for (size_t part = 0; part < Glu::kParts; ++part) bytes += in_file(expert, part).size;
  return bytes;
}

// A slot has the blocks of the three matrices, one after another. `slot_bytes` in disk.py allows for that.
uint8_t* blocks_in_slot(const DiskTier::Expert& expert, size_t part) {
  uint8_t* at = expert.layer->pool->memory + expert.slot * expert.layer->pool->slot_bytes;
  for (size_t before = 0; before < part; ++before)
    at += in_file(expert, before).aligned(DiskTier::kBlock).size;
  return at;
}

}  // namespace

DiskTier::~DiskTier() {
  {
    std::lock_guard lock(mutex_);
    is_closed_ = true;
  }
  has_work_.notify_all();
  for (std::thread& reader : readers_) reader.join();
}

DiskTier::Layer& DiskTier::add_layer(Layer given, int64_t count, bool follows) {
  Layer* before = follows ? &layers_.back() : nullptr;
  Layer& layer = layers_.emplace_back(std::move(given));
  if (before) before->next = &layer;
  for (int32_t index = 0; index < count; ++index) layer.experts.push_back({.layer = &layer, .index = index});
  for (Expert& expert : layer.experts) experts_.push_back(&expert);
  return layer;
}

void DiskTier::resize(Pool& pool, uint8_t* memory, int64_t limit, int64_t ahead) {
  std::unique_lock lock(mutex_);
  if (!pool.memory) pool.memory = memory;
  pool.limit = limit;
  pool.ahead = ahead;
  for (; std::ssize(pool.slots) > limit; pool.slots.pop_back()) {
    has_changed_.wait(lock, [&] {
      const Expert* last = pool.slots.back();
      return !last || (!last->users && last->state == Expert::kPresent);
    });
    if (pool.slots.back()) evict(*pool.slots.back());
  }
  pool.slots.resize(limit);
  pool.touched = std::min(pool.touched, limit);
  has_work_.notify_all();
}

int64_t DiskTier::resident_bytes(const Pool& pool) {
  std::lock_guard lock(mutex_);
  const int64_t samples = std::min(kSamples, pool.touched);
  int64_t resident = 0;
  for (int64_t i = 0; i < samples; ++i) {
    const int64_t slot = i * pool.touched / samples;
    const Expert* held = pool.slots.size() > size_t(slot) ? pool.slots[slot] : nullptr;
    const bool is_new = held && held->state == Expert::kReading;
    resident += is_new || !absent_bytes({pool.memory + slot * pool.slot_bytes, 1});
  }
  return samples ? pool.touched * resident / samples * pool.slot_bytes : 0;
}

void DiskTier::rank(const float* worth, float of_a_use) {
  std::lock_guard lock(mutex_);
  for (Expert* expert : experts_) expert->worth = *worth++;
  worth_of_a_use_ = of_a_use;
}

void DiskTier::fill(std::span<const int64_t> numbers) {
  std::lock_guard lock(mutex_);
  filling_.clear();
  for (int64_t number : numbers) filling_.push_back(experts_[number]);
  wake_readers();
}

std::string DiskTier::last_failure() {
  std::lock_guard lock(mutex_);
  return failure_;
}

// The system drops pages of the mapped file with no word, so it is asked each time.
bool DiskTier::is_present(Expert& expert) {
  if (expert.slot < 0 && !expert.users && expert.state != Expert::kReading) {
    expert.state = expert.layer->pool->limit ? Expert::kAbsent : Expert::kPresent;
    for (size_t part = 0; part < Glu::kParts && expert.state == Expert::kPresent; ++part) {
      if (absent_bytes(in_file(expert, part))) expert.state = Expert::kAbsent;
    }
  }
  return expert.state == Expert::kPresent;
}

DiskTier::Addresses DiskTier::addresses(const Expert& expert) const {
  Addresses found;
  for (size_t part = 0; part < Glu::kParts; ++part) {
    const Range own = in_file(expert, part);
    found[part] =
        expert.slot < 0 ? own.data : blocks_in_slot(expert, part) + (own.data - own.aligned(kBlock).data);
  }
  return found;
}

void DiskTier::need(Expert& expert) {
  ++expert.users;
  if (expert.state != Expert::kAbsent) return;
  expert.failure.clear();
  needed_.push_back(&expert);
}

void DiskTier::guess(Layer& layer, std::span<const int32_t> experts) {
  settle_guesses(layer, false);
  int64_t room = layer.pool->ahead;
  for (int32_t index : experts) {
    Expert& expert = layer.experts[index];
    if (expert.worth < 0) continue;
    if (!is_present(expert)) {
      if (room-- <= 0) continue;
      guessed_.push_back(&expert);
    }
    expert.is_guessed = true;
    layer.guesses.push_back(&expert);
  }
}

// Those that the layer has really chosen are no longer marked as read on a guess.
void DiskTier::settle_guesses(Layer& layer, bool counts_waste) {
  for (Expert* expert : std::exchange(layer.guesses, {})) {
    if (counts_waste && expert->is_read_on_a_guess) count(kWastedBytes, bytes_of(*expert));
    expert->is_guessed = expert->is_read_on_a_guess = false;
  }
}

void DiskTier::wake_readers() {
  if (needed_.empty() && guessed_.empty() && filling_.empty()) return;
  while (readers_.size() < kReaders) readers_.emplace_back([this] { serve(); });
  has_work_.notify_one();  // each wakes the next
}

void DiskTier::evict(Expert& expert) {
  expert.layer->pool->slots[std::exchange(expert.slot, -1)] = nullptr;
  expert.state = Expert::kAbsent;
  expert.was_evicted = true;
  count(kEvictions, 1);
}

// Takes an empty slot, or that of the idle expert of least worth, if that is below `most_worth`. So newcomers
// that prove cold take each other's slots, and a prompt passes through the coldest.
bool DiskTier::find_slot(Expert& expert, float most_worth) {
  Pool& pool = *expert.layer->pool;
  if (!pool.limit) return true;
  int64_t best = -1;
  for (int64_t slot = 0; slot < pool.limit; ++slot) {
    const Expert* held = pool.slots[slot];
    if (!held) {
      best = slot;
      break;
    }
    const float worth = held->worth + (held->is_guessed ? kWorthOfAGuess : 0);
    if (worth < most_worth && !held->users && held->state == Expert::kPresent)
      best = slot, most_worth = worth;
  }
  if (best < 0) return false;
  if (pool.slots[best]) evict(*pool.slots[best]);
  pool.slots[expert.slot = best] = &expert;
  pool.touched = std::max(pool.touched, best + 1);
  return true;
}

// A slot is taken only now, so a guess that is withdrawn in time evicts nothing.
void DiskTier::begin_next() {
  for (std::deque<Expert*>* queue : {&needed_, &guessed_, &filling_}) {
    const bool is_needed = queue == &needed_, is_guess = queue == &guessed_;
    for (; !queue->empty(); queue->pop_front()) {
      Expert& expert = *queue->front();
      const bool is_wanted = is_needed ? expert.users > 0 : !is_guess || expert.is_guessed;
      if (!is_wanted || expert.state != Expert::kAbsent) continue;
      if (!find_slot(expert, is_needed ? INFINITY : is_guess ? kWorthOfAGuess : expert.worth / 2)) {
        if (is_needed) return;  // until a product lets go of one
        continue;
      }
      queue->pop_front();
      expert.state = Expert::kReading;
      expert.unread_parts = Glu::kParts;
      expert.is_read_on_a_guess = is_guess;
      expert.failure.clear();
      count(kRereads, expert.was_evicted);
      for (size_t part = 0; part < Glu::kParts; ++part)
        reads_.push_back({&expert, part, is_needed || is_guess});
      return;
    }
  }
}

void DiskTier::serve() {
  for (std::unique_lock lock(mutex_); !is_closed_;) {
    if (reads_.empty()) begin_next();
    if (reads_.empty()) {
      has_work_.wait(lock);
      continue;
    }
    const Read own = reads_.front();
    reads_.pop_front();
    lock.unlock();
    has_work_.notify_one();
    std::string failure = read(own);
    lock.lock();
    Expert& expert = *own.expert;
    if (!failure.empty()) expert.failure = std::move(failure);
    if (--expert.unread_parts) continue;
    expert.state = expert.failure.empty() ? Expert::kPresent : Expert::kAbsent;
    if (expert.state == Expert::kAbsent && expert.slot >= 0) {
      expert.layer->pool->slots[std::exchange(expert.slot, -1)] = nullptr;
    }
    has_changed_.notify_all();
  }
}

// Returns why it failed, or nothing. A checkpoint's matrix may lie in several files.
std::string DiskTier::read(const Read& read) {
  const Range matrix = in_file(*read.expert, read.part), blocks = matrix.aligned(kBlock);
  for (const Source& source : sources_) {
    const uint8_t *begin = std::max(blocks.data, source.mapped.data),
                  *end = std::min(matrix.data + matrix.size, source.mapped.data + source.mapped.size);
    if (begin >= end) continue;
    auto failure = [&](const std::string& cause) { return "cannot read " + source.name + ": " + cause; };
    if (read.expert->slot < 0) {
      if (read.is_counted) count(kBytes, absent_bytes({begin, end - begin}));
      if (const int error = page_in({begin, end - begin}))
        return failure(std::generic_category().message(error));
      continue;
    }
    uint8_t* out = blocks_in_slot(*read.expert, read.part);
    for (const uint8_t* at = begin; at < end;) {
      const ssize_t got = pread(source.descriptor, out + (at - blocks.data),
                                round_up(end - begin, kBlock) - (at - begin), at - source.mapped.data);
      if (got < 0 && errno == EINTR) continue;
      if (got <= 0) return failure(got ? std::generic_category().message(errno) : "it has been cut short");
      at += got;
      if (read.is_counted) count(kBytes, got);
    }
  }
  return {};
}

}  // namespace strata
