#include "cards.h"

#include <sys/mman.h>

#include <chrono>
#include <cstdlib>
#include <deque>
#include <fstream>
#include <iostream>
#include <mutex>
#include <sstream>
#include <thread>
#include <utility>
#include <vector>

namespace standin {
namespace {

// A real stream queues about this many kernels, and then holds up the host.
constexpr int kQueueLength = 1024;
// A card lags behind its host, so a poll says "done" only after this many tries or this long.
constexpr int kQueriesUntilDone = 50;
constexpr auto kLongestLag = std::chrono::seconds(1);

struct Access {
  const char* start;
  const char* end;
  bool writes;
  long tick;
  std::string work;
};

struct Block {
  size_t bytes;
  int card;
};

struct State {
  std::recursive_mutex mutex;
  Stream default_streams[kCards] = {{0}, {1}, {2}, {3}};
  std::vector<Stream*> streams;
  History finished;  // as far as the host has learnt
  std::map<const Stream*, std::deque<Access>> unfinished;
  std::map<const char*, Block> blocks;
  size_t used_bytes[kCards] = {};
  std::atomic<bool> contexts[kCards] = {};
  void (*on_host_wait)(const char* what) = nullptr;
};

// Never destroyed, because PyTorch frees its events and memory until the process's last moment.
State& state() {
  static State* state = new State;
  return *state;
}

using Lock = std::lock_guard<std::recursive_mutex>;

void nap() { std::this_thread::sleep_for(std::chrono::milliseconds(5)); }

long tick_of(const History& history, const Stream* stream) {
  auto found = history.ticks.find(stream);
  return found == history.ticks.end() ? 0 : found->second;
}

History copy_of(const History& history) {
  Lock lock(state().mutex);
  return history;
}

// Once the host has met a failed assertion, every later call fails too, as on a real card.
Outcome learn(const History& history) {
  Lock lock(state().mutex);
  state().finished.join(history);
  return state().finished.asserted ? Outcome::kAsserted : Outcome::kDone;
}

Outcome wait_on_host(const History& history, const char* what) {
  while (history.is_blocked() && !history.asserted) {
    nap();
  }
  if (auto listener = state().on_host_wait) {
    listener(what);
  }
  return learn(history);
}

void report_race(const Access& earlier, const Access& later) {
  std::ostringstream line;
  line << "race: " << earlier.work << (earlier.writes ? " writes" : " reads") << ", then "
       << later.work << (later.writes ? " writes" : " reads") << " on another stream\n";
  if (const char* log = std::getenv("STANDIN_RACE_LOG")) {
    std::ofstream(log, std::ios::app) << line.str();
  } else {
    std::cerr << line.str();
  }
}

const std::vector<int>& visible_numbers() {
  static const std::vector<int> numbers = [] {
    const char* chosen = std::getenv("CUDA_VISIBLE_DEVICES");
    std::istringstream list(chosen ? chosen : "0,1,2,3");
    std::vector<int> found;
    for (int number; list >> number && 0 <= number && number < kCards; list.ignore()) {
      found.push_back(number);
    }
    return found;
  }();
  return numbers;
}

}  // namespace

void History::join(const History& other) {
  for (auto [stream, tick] : other.ticks) {
    ticks[stream] = std::max(ticks[stream], tick);
  }
  obstacles.insert(other.obstacles.begin(), other.obstacles.end());
  asserted |= other.asserted;
}

bool History::is_blocked() const {
  for (const auto& obstacle : obstacles) {
    if (!obstacle->cleared) {
      return true;
    }
  }
  return false;
}

int visible_cards() { return visible_numbers().size(); }

int physical_card(int card) { return visible_numbers().at(card); }

int& current_card() {
  thread_local int card = 0;
  return card;
}

void open_context() { state().contexts[current_card()] = true; }

bool has_context(int card) { return state().contexts[card]; }

Stream& stream_of(void* handle, int card) {
  return handle ? *static_cast<Stream*>(handle) : state().default_streams[card];
}

Stream* new_stream() {
  Lock lock(state().mutex);
  return state().streams.emplace_back(new Stream{current_card()});
}

Outcome launch(Stream& stream) {
  open_context();
  if (stream.card != current_card()) {
    return Outcome::kWrongCard;
  }
  std::unique_lock lock(state().mutex);
  if (stream.history.is_blocked() && ++stream.blocked_launches > kQueueLength) {
    History queued = stream.history;
    lock.unlock();
    return wait_on_host(queued, "launch");
  }
  return learn({});
}

Outcome record(Event& event, Stream& stream) {
  Lock lock(state().mutex);
  event.history = stream.history;
  event.queries = 0;
  event.recorded_at = std::chrono::steady_clock::now();
  return event.card == stream.card ? Outcome::kDone : Outcome::kWrongCard;
}

void wait(Stream& stream, const Event& event) {
  Lock lock(state().mutex);
  stream.history.join(event.history);
}

Outcome query(Event& event) {
  Lock lock(state().mutex);
  if (event.history.asserted || state().finished.asserted) {
    return learn(event.history);
  }
  bool is_known = true;
  for (auto [stream, tick] : event.history.ticks) {
    is_known &= tick <= tick_of(state().finished, stream);
  }
  bool has_caught_up = ++event.queries >= kQueriesUntilDone ||
                       std::chrono::steady_clock::now() - event.recorded_at > kLongestLag;
  if (event.history.is_blocked() || !(is_known || has_caught_up)) {
    return Outcome::kNotReady;
  }
  return learn(event.history);
}

Outcome synchronize(const Event& event) { return wait_on_host(copy_of(event.history), "event"); }

Outcome synchronize(const Stream& stream) {
  return wait_on_host(copy_of(stream.history), "stream");
}

Outcome synchronize_card() {
  History all;
  {
    Lock lock(state().mutex);
    all = stream_of(nullptr).history;
    for (const Stream* stream : state().streams) {
      if (stream->card == current_card()) {
        all.join(stream->history);
      }
    }
  }
  return wait_on_host(all, "card");
}

void block(Stream& stream, std::shared_ptr<Obstacle> obstacle) {
  Lock lock(state().mutex);
  stream.history.obstacles.insert(std::move(obstacle));
}

void fail_assertion(Stream& stream) {
  Lock lock(state().mutex);
  stream.history.asserted = true;
}

bool is_stalled(const Stream& stream) {
  Lock lock(state().mutex);
  return stream.history.is_blocked() || stream.history.asserted;
}

void touch(Stream& stream, const void* start, size_t bytes, bool writes, const std::string& work) {
  Lock lock(state().mutex);
  const char* first = static_cast<const char*>(start);
  Access access{first, first + bytes, writes, ++stream.history.ticks[&stream], work};
  for (auto& [other, accesses] : state().unfinished) {
    long finished = tick_of(state().finished, other);
    while (!accesses.empty() && accesses.front().tick <= finished) {
      accesses.pop_front();
    }
    long ordered = tick_of(stream.history, other);
    for (auto earlier = accesses.rbegin(); earlier != accesses.rend(); ++earlier) {
      if (earlier->tick <= ordered) {
        break;
      }
      bool overlaps = earlier->start < access.end && access.start < earlier->end;
      if (overlaps && (writes || earlier->writes)) {
        report_race(*earlier, access);
        break;
      }
    }
  }
  state().unfinished[&stream].push_back(std::move(access));
}

void* allocate(size_t bytes, int card) {
  Lock lock(state().mutex);
  open_context();
  if (card != kPinned) {
    if (bytes > free_bytes(card)) {
      return nullptr;
    }
    state().used_bytes[card] += bytes;
  }
  // Pages cost nothing until they are touched, so a test can fill a card.
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* block = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, flags, -1, 0);
  madvise(block, bytes, MADV_HUGEPAGE);  // a real model's time goes to page faults otherwise
  state().blocks[static_cast<char*>(block)] = {bytes, card};
  return block;
}

void release(void* block) {
  // cudaFree waits for the block's card, so whoever gets its addresses next has no race with it.
  int owner = owner_of(block);
  int caller = std::exchange(current_card(), owner < 0 ? current_card() : owner);
  synchronize_card();
  current_card() = caller;
  Lock lock(state().mutex);
  if (auto entry = state().blocks.extract(static_cast<char*>(block))) {
    if (entry.mapped().card != kPinned) {
      state().used_bytes[entry.mapped().card] -= entry.mapped().bytes;
    }
    munmap(block, entry.mapped().bytes + 1);
  }
}

size_t free_bytes(int card) {
  Lock lock(state().mutex);
  return kCardBytes - state().used_bytes[card];
}

int owner_of(const void* address) {
  Lock lock(state().mutex);
  auto after = state().blocks.upper_bound(static_cast<const char*>(address));
  if (after == state().blocks.begin()) {
    return kUnknown;
  }
  auto [start, block] = *std::prev(after);
  return address < start + block.bytes ? block.card : kUnknown;
}

bool& inside_operator() {
  thread_local bool inside = false;
  return inside;
}

// For standin.py.
extern "C" void standin_on_host_wait(void (*listener)(const char*)) {
  state().on_host_wait = listener;
}

extern "C" void standin_hang(void* stream) {
  block(stream_of(stream), std::make_shared<Obstacle>());
}

}  // namespace standin
