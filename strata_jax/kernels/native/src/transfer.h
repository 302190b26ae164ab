// Copies between a device's buffers and the host, through pinned memory that is used again and again.
//
// A layer borrows a transfer, and calls `download`, `wait`, and then `send` or `upload`. The one wait covers
// all that earlier borrowers queued, since a transfer always serves the same stream. So nobody has to wait
// for a `send`.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>

#include "driver.h"
#include "pool.h"

namespace strata {

using Bytes = std::span<const uint8_t>;

// Every method throws if the driver fails, and needs the stream's context to be current.
class Transfer {
  struct GiveBack {
    void operator()(Transfer* transfer) const;
  };

 public:
  using Borrowed = std::unique_ptr<Transfer, GiveBack>;

  // A stream gets as many transfers as are ever borrowed at once: one for each stage that runs on it.
  static Borrowed borrow(const Stream& stream);

  const Stream& stream() const { return stream_; }

  // Queues copies of device buffers to the host.
  void download(std::initializer_list<Bytes> buffers);

  // Spins until they have arrived, and returns them end to end. Work that was queued later goes on.
  const uint8_t* wait();

  // Memory to `send` from. It is free once `wait` has returned.
  uint8_t* outbox(size_t bytes);

  // Queues a copy from the outbox, behind all that is on the stream.
  void send(uint8_t* device, Bytes part);

  // Lays matrices of `bytes` each end to end on the device, on a second stream. The copies run beside what
  // was queued since `download`, which therefore must not use that memory.
  void upload(uint8_t* device, std::span<const uint8_t* const> matrices, size_t bytes, Budget budget);

  // Sleeps until they have arrived. Nothing that reads them may be queued before.
  void wait_for_uploads();

 private:
  enum class Waiting { kAsleep, kSpinning };  // how a thread waits for an event

  struct Pinned {
    void* memory = nullptr;
    size_t capacity = 0;
  };
  struct Piece {
    Pinned buffer;
    void* sent = nullptr;  // an event
  };

  explicit Transfer(const Stream& stream) : stream_(stream), driver_(*stream.driver) {}

  uint8_t* reserve(Pinned& buffer, size_t bytes);
  void record(void*& event, void* stream, Waiting waiting);

  const Stream stream_;
  const Driver& driver_;
  Pinned inbox_, outbox_;
  void* arrived_ = nullptr;  // an event
  void* second_stream_ = nullptr;
  std::array<Piece, 4> ring_;  // the CPU fills one while the others cross the bus
  size_t pieces_sent_ = 0;
};

}  // namespace strata
