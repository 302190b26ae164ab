#include "transfer.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <mutex>
#include <vector>

#include "kernels.h"

namespace strata {
namespace {

// On the bus a piece takes a few hundred microseconds, which is longer than waking from an event does.
constexpr size_t kPieceBytes = 4 << 20;
// A small upload is cut up too, so that the bus can start before the CPU has filled it all.
constexpr size_t kLeastPieces = 8;
// One core copies more slowly than the bus does, so the pool fills a piece in tasks of this size.
constexpr size_t kTaskBytes = 128 << 10;

struct Shelf {
  std::mutex mutex;
  std::vector<Transfer*> idle;
};

Shelf& shelf() {
  static Shelf* instance = new Shelf;  // never destroyed: the driver may be gone at exit
  return *instance;
}

// Fills `piece` with what begins at byte `first` when the matrices are laid end to end.
void gather(std::span<uint8_t> piece, size_t first, std::span<const uint8_t* const> matrices, size_t bytes,
            Budget budget) {
  parallel_for(budget, divide_up(piece.size(), kTaskBytes), [&](size_t task) {
    const size_t end = std::min(piece.size(), (task + 1) * kTaskBytes);
    for (size_t at = task * kTaskBytes; at < end;) {
      const size_t matrix = (first + at) / bytes, offset = (first + at) % bytes;
      const size_t count = std::min(end - at, bytes - offset);
      std::memcpy(&piece[at], matrices[matrix] + offset, count);
      at += count;
    }
  });
}

}  // namespace

Transfer::Borrowed Transfer::borrow(const Stream& stream) {
  std::lock_guard lock(shelf().mutex);
  std::vector<Transfer*>& idle = shelf().idle;
  auto found = std::ranges::find(idle, stream, &Transfer::stream);
  if (found == idle.end()) return Borrowed(new Transfer(stream));
  Borrowed transfer(*found);
  idle.erase(found);
  return transfer;
}

void Transfer::GiveBack::operator()(Transfer* transfer) const {
  std::lock_guard lock(shelf().mutex);
  shelf().idle.push_back(transfer);
}

// An outgrown buffer is not freed: a copy may still be using it, and freeing waits for the whole device. As
// sizes are powers of two, the outgrown ones together are smaller than the one in use.
uint8_t* Transfer::reserve(Pinned& buffer, size_t bytes) {
  if (bytes > buffer.capacity) {
    Pinned larger = {.capacity = std::bit_ceil(bytes)};
    check(driver_.allocate_pinned(&larger.memory, larger.capacity, 0));
    buffer = larger;
  }
  return static_cast<uint8_t*>(buffer.memory);
}

void Transfer::record(void*& event, void* stream, Waiting waiting) {
  const unsigned flags = Driver::kDisableTiming | (waiting == Waiting::kAsleep ? Driver::kBlockingSync : 0);
  if (!event) check(driver_.create_event(&event, flags));
  check(driver_.record_event(event, stream));
}

void Transfer::download(std::initializer_list<Bytes> buffers) {
  size_t total = 0;
  for (Bytes buffer : buffers) total += buffer.size();
  uint8_t* next = reserve(inbox_, total);
  for (Bytes buffer : buffers) {
    if (!buffer.empty()) check(driver_.to_host(next, buffer.data(), buffer.size(), stream_.handle));
    next += buffer.size();
  }
  // Waking would add over 100 microseconds to every layer, and the stage has a core of its own.
  record(arrived_, stream_.handle, Waiting::kSpinning);
}

const uint8_t* Transfer::wait() {
  check(driver_.wait_for_event(arrived_));
  return static_cast<const uint8_t*>(inbox_.memory);
}

uint8_t* Transfer::outbox(size_t bytes) { return reserve(outbox_, bytes); }

void Transfer::send(uint8_t* device, Bytes part) {
  check(driver_.to_device(device, part.data(), part.size(), stream_.handle));
}

void Transfer::upload(uint8_t* device, std::span<const uint8_t* const> matrices, size_t bytes,
                      Budget budget) {
  const size_t total = matrices.size() * bytes;
  const size_t step = std::min<size_t>(kPieceBytes, divide_up(total, kLeastPieces));
  if (!total) return;
  if (!second_stream_) check(driver_.create_stream(&second_stream_, Driver::kNonBlocking));
  try {
    for (size_t first = 0; first < total; first += step) {
      Piece& piece = ring_[pieces_sent_++ % ring_.size()];
      if (piece.sent) check(driver_.wait_for_event(piece.sent));
      std::span<uint8_t> staged(reserve(piece.buffer, step), std::min(step, total - first));
      gather(staged, first, matrices, bytes, budget);
      check(driver_.to_device(device + first, staged.data(), staged.size(), second_stream_));
      record(piece.sent, second_stream_, Waiting::kAsleep);
    }
  } catch (...) {
    driver_.wait_for_stream(second_stream_);  // XLA frees the memory next, and knows nothing of this stream
    throw;
  }
}

void Transfer::wait_for_uploads() {
  const int status = driver_.wait_for_event(ring_[(pieces_sent_ - 1) % ring_.size()].sent);
  if (status) driver_.wait_for_stream(second_stream_);  // as above
  check(status);
}

}  // namespace strata
