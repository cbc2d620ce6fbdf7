// Imaginary cards whose memory is the host's. All work is done as it is issued, and the cards only
// keep track of what a real one would be allowed to run in which order.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <map>
#include <memory>
#include <set>
#include <string>

namespace standin {

constexpr int kCards = 4;
constexpr size_t kCardBytes = size_t{80} << 30;

struct Stream;

// A kernel that does not end until something clears it, as an abort does for NCCL's.
struct Obstacle {
  std::atomic<bool> cleared{false};
};

// All the work that comes before some point: a vector clock, and what has gone wrong on the way.
struct History {
  std::map<const Stream*, long> ticks;
  std::set<std::shared_ptr<Obstacle>> obstacles;
  bool asserted = false;  // a kernel's assertion has failed

  void join(const History& other);
  bool is_blocked() const;
};

struct Stream {
  int card = 0;
  History history;
  int blocked_launches = 0;
};

struct Event {
  int card = 0;
  History history;
  int queries = 0;
  std::chrono::steady_clock::time_point recorded_at;
};

enum class Outcome { kDone, kNotReady, kAsserted, kWrongCard };

// Cards are numbered as the process sees them, after CUDA_VISIBLE_DEVICES.
int visible_cards();
int physical_card(int card);
int& current_card();  // of this thread
void open_context();  // on the current card
bool has_context(int card);

// A null handle is the card's default stream.
Stream& stream_of(void* handle, int card = current_card());
Stream* new_stream();

Outcome launch(Stream& stream);
Outcome record(Event& event, Stream& stream);
void wait(Stream& stream, const Event& event);
Outcome query(Event& event);
Outcome synchronize(const Event& event);
Outcome synchronize(const Stream& stream);
Outcome synchronize_card();

void block(Stream& stream, std::shared_ptr<Obstacle> obstacle);
void fail_assertion(Stream& stream);
bool is_stalled(const Stream& stream);  // by either of those

// Declares that the stream's next work touches this memory, and reports any race with earlier work.
// It goes by address, so it also sees a block that PyTorch's allocator has handed out too early.
void touch(Stream& stream, const void* start, size_t bytes, bool writes, const std::string& work);

constexpr int kPinned = -1;  // in place of a card
constexpr int kUnknown = -2;
void* allocate(size_t bytes, int card);  // null if the card is full
void release(void* block);
size_t free_bytes(int card);
int owner_of(const void* address);

// Whether this thread is inside a CUDA operator, whose kernels have left its memory undefined.
bool& inside_operator();

}  // namespace standin
