// NCCL over local sockets, with its rules at their strictest:
//
// - There are no tags. Calls match in order, and must be of one kind and size.
// - A call holds up the host until all its partners have made theirs. A real send may do so too,
//   because loading a kernel can wait behind it.
// - A collective must not run beside the work of another communicator on its card.
// - A partner that is stalled, or lost, stalls the caller's stream until the communicator's abort.
// - Two ranks cannot share a card, unless NCCL_HOSTID tells them apart.
#include "nccl.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <bit>
#include <cstdint>
#include <cstring>
#include <functional>
#include <mutex>
#include <random>
#include <vector>

#include "cards.h"

using namespace standin;

struct ncclComm {
  int rank;
  std::vector<int> sockets;  // to each rank; -1 for this one
  std::atomic<ncclResult_t> error{ncclSuccess};
  std::shared_ptr<Obstacle> until_abort = std::make_shared<Obstacle>();

  int size() const { return sockets.size(); }
};

namespace {

// The faults that a test can ask for. standin.py describes them.
enum Fault { kNone, kLinkFailsInFlight, kLinkHasFailed, kCannotConnect, kGarblesSends };
std::atomic<int> fault{kNone};

std::mutex journal_mutex;
std::string journal;
thread_local const char* last_error = "";

void note(const std::string& call, size_t number) {
  std::lock_guard lock(journal_mutex);
  journal += call + " " + std::to_string(number) + "\n";
}

ncclResult_t refuse(const char* why) {
  last_error = why;
  return ncclInvalidUsage;
}

// Sockets

struct LostPeer {};

void write_all(int socket, const void* data, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    ssize_t count = send(socket, static_cast<const char*>(data) + done, bytes - done, MSG_NOSIGNAL);
    if (count < 0 && errno != EINTR) {
      throw LostPeer{};
    }
    done += std::max<ssize_t>(count, 0);
  }
}

void read_all(int socket, void* data, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    ssize_t count = recv(socket, static_cast<char*>(data) + done, bytes - done, 0);
    if (count == 0 || (count < 0 && errno != EINTR)) {
      throw LostPeer{};
    }
    done += std::max<ssize_t>(count, 0);
  }
}

// In Linux's abstract namespace, so that a killed job leaves no file behind.
sockaddr_un address_of(const ncclUniqueId& id, int rank) {
  sockaddr_un address{.sun_family = AF_UNIX};
  snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%.40s-%d", id.internal, rank);
  return address;
}

int new_socket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

// Each rank dials those below it, and answers those above.
void connect_all(ncclComm& comm, const ncclUniqueId& id) {
  int listener = new_socket();
  sockaddr_un own = address_of(id, comm.rank);
  bind(listener, reinterpret_cast<sockaddr*>(&own), sizeof own);
  listen(listener, comm.size());
  for (int peer = 0; peer < comm.rank; ++peer) {
    sockaddr_un address = address_of(id, peer);
    comm.sockets[peer] = new_socket();
    while (connect(comm.sockets[peer], reinterpret_cast<sockaddr*>(&address), sizeof address)) {
      usleep(2000);
    }
    write_all(comm.sockets[peer], &comm.rank, sizeof comm.rank);
  }
  for (int callers = comm.size() - comm.rank - 1; callers > 0;) {
    int socket = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    if (socket >= 0) {
      int peer;
      read_all(socket, &peer, sizeof peer);
      comm.sockets[peer] = socket;
      --callers;
    }
  }
  close(listener);
}

void hang_up(ncclComm& comm) {
  for (int socket : comm.sockets) {
    shutdown(socket, SHUT_RDWR);
  }
}

std::vector<int> others(const ncclComm& comm) {
  std::vector<int> ranks;
  for (int rank = 0; rank < comm.size(); ++rank) {
    if (rank != comm.rank) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

void broadcast(ncclComm& comm, const void* source, void* target, size_t bytes, int root) {
  if (comm.rank != root) {
    read_all(comm.sockets[root], target, bytes);
    return;
  }
  for (int peer : others(comm)) {
    write_all(comm.sockets[peer], source, bytes);
  }
  std::memmove(target, source, bytes);
}

void gather(ncclComm& comm, const void* own, void* all, size_t bytes) {
  for (int root = 0; root < comm.size(); ++root) {
    broadcast(comm, own, static_cast<char*>(all) + root * bytes, bytes, root);
  }
}

bool shares_a_card(ncclComm& comm) {
  const char* host = std::getenv("NCCL_HOSTID");
  size_t own = std::hash<std::string>{}(host ? host : "") + physical_card(current_card());
  std::vector<size_t> cards(comm.size());
  gather(comm, &own, cards.data(), sizeof own);
  return std::set(cards.begin(), cards.end()).size() < cards.size();
}

// Calls

struct Call {
  std::string name;
  const void* source;
  size_t source_bytes;
  void* target;
  size_t target_bytes;
  int peer = -1;  // none in a collective

  bool is_collective() const { return peer < 0; }
};

// What partners tell each other before any data moves.
struct Greeting {
  size_t kind;
  size_t bytes;
  bool is_stalled;
};

void declare_accesses(const Call& call, Stream& stream) {
  touch(stream, call.source, call.source_bytes, false, call.name);
  touch(stream, call.target, call.target_bytes, true, call.name);
  // Transfers read this byte and collectives write it, so a forbidden overlap shows as a race.
  static char turns[kCards];
  touch(stream, &turns[stream.card], 1, call.is_collective(), call.name + "'s turn on the card");
}

ncclResult_t perform(
    const Call& call, ncclComm& comm, cudaStream_t handle, std::function<void()> move_data) {
  if (fault == kLinkHasFailed) {
    comm.error = ncclRemoteError;
  }
  if (comm.error != ncclSuccess) {
    return comm.error;
  }
  if (fault == kLinkFailsInFlight) {
    hang_up(comm);
  }
  Stream& stream = stream_of(handle);
  Greeting own{
      .kind = call.is_collective() ? std::hash<std::string>{}(call.name) : 0,
      .bytes = std::max(call.source_bytes, call.target_bytes),
      .is_stalled = is_stalled(stream),
  };
  note(call.name, own.bytes);
  declare_accesses(call, stream);
  std::vector<int> partners = call.is_collective() ? others(comm) : std::vector{call.peer};
  try {
    for (int partner : partners) {
      write_all(comm.sockets[partner], &own, sizeof own);
    }
    for (int partner : partners) {
      Greeting theirs;
      read_all(comm.sockets[partner], &theirs, sizeof theirs);
      if (theirs.kind != own.kind || theirs.bytes != own.bytes) {
        return refuse("the ranks' calls differ in kind or size");
      }
      if (theirs.is_stalled) {
        block(stream, comm.until_abort);
      }
    }
    move_data();
  } catch (LostPeer) {
    // The kernel has been launched, so the call succeeds, and the error must be asked for.
    comm.error = ncclRemoteError;
    block(stream, comm.until_abort);
  }
  return ncclSuccess;
}

// Arithmetic

struct Bfloat16 {
  uint16_t bits;

  explicit Bfloat16(float value) {
    uint32_t wide = std::bit_cast<uint32_t>(value);
    uint32_t to_nearest_even = 0x7fff + (wide >> 16 & 1);
    bits = value != value ? 0x7fc0 : (wide + to_nearest_even) >> 16;
  }

  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

template <typename Stored, typename Wide = Stored>
void sum_rows(const void* rows, int row_count, size_t length, int divisor, void* sums) {
  for (size_t column = 0; column < length; ++column) {
    Wide sum = 0;
    for (int row = 0; row < row_count; ++row) {
      sum += static_cast<Wide>(static_cast<const Stored*>(rows)[row * length + column]);
    }
    static_cast<Stored*>(sums)[column] = static_cast<Stored>(sum / divisor);
  }
}

struct Type {
  size_t bytes;
  void (*sum_rows)(const void*, int, size_t, int, void*);
};

const std::map<ncclDataType_t, Type> kTypes = {
    {ncclInt8, {1, sum_rows<int8_t>}},
    {ncclUint8, {1, sum_rows<uint8_t>}},
    {ncclInt32, {4, sum_rows<int32_t>}},
    {ncclInt64, {8, sum_rows<int64_t>}},
    {ncclFloat16, {2, sum_rows<_Float16, float>}},
    {ncclBfloat16, {2, sum_rows<Bfloat16, float>}},
    {ncclFloat32, {4, sum_rows<float>}},
    {ncclFloat64, {8, sum_rows<double>}},
};

// The start of ncclConfig_t.
struct Config {
  size_t size;
  unsigned magic;
  unsigned version;
  int blocking;
  int cluster_size;
  int min_blocks;
  int max_blocks;
};

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  switch (result) {
    case ncclRemoteError:
      return "remote process exited or there was a network error";
    case ncclSystemError:
      return "unhandled system error";
    default:
      return "invalid usage";
  }
}

const char* ncclGetLastError(ncclComm_t) { return last_error; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  snprintf(id->internal, sizeof id->internal, "nccl-%d-%u", getpid(), std::random_device{}());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* result, int size, ncclUniqueId id, int rank) {
  if (fault == kCannotConnect) {
    return ncclSystemError;
  }
  // Never freed, because another thread may still ask it for its error.
  ncclComm* comm = new ncclComm{rank, std::vector<int>(size, -1)};
  try {
    connect_all(*comm, id);
    if (shares_a_card(*comm)) {
      return refuse("Duplicate GPU detected");
    }
  } catch (LostPeer) {
    return ncclRemoteError;
  }
  note("ncclCommInitRank", size);
  *result = comm;
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(
    ncclComm_t* result, int size, ncclUniqueId id, int rank, const Config* config) {
  if (config && config->max_blocks > 0) {
    note("maxCTAs", config->max_blocks);
  }
  return ncclCommInitRank(result, size, id, rank);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  *error = comm->error;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm) {
    hang_up(*comm);
    comm->until_abort->cleared = true;
  }
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t) { return ncclSuccess; }

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  hang_up(*comm);
  return ncclSuccess;
}

// The calls of a group run one by one, which is right for a group of one.
ncclResult_t ncclGroupStart() { return ncclSuccess; }

ncclResult_t ncclGroupEnd() { return ncclSuccess; }

ncclResult_t ncclSend(
    const void* source, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
    cudaStream_t stream) {
  size_t bytes = count * kTypes.at(type).bytes;
  return perform({"ncclSend", source, bytes, nullptr, 0, peer}, *comm, stream, [&] {
    std::string data(static_cast<const char*>(source), bytes);
    if (fault == kGarblesSends) {
      data[bytes / 2] ^= 1;
    }
    write_all(comm->sockets[peer], data.data(), bytes);
  });
}

ncclResult_t ncclRecv(
    void* target, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
    cudaStream_t stream) {
  size_t bytes = count * kTypes.at(type).bytes;
  return perform({"ncclRecv", nullptr, 0, target, bytes, peer}, *comm, stream, [&] {
    read_all(comm->sockets[peer], target, bytes);
  });
}

ncclResult_t ncclAllGather(
    const void* source, void* target, size_t count, ncclDataType_t type, ncclComm_t comm,
    cudaStream_t stream) {
  size_t bytes = count * kTypes.at(type).bytes;
  Call call{"ncclAllGather", source, bytes, target, bytes * comm->size()};
  return perform(call, *comm, stream, [&] { gather(*comm, source, target, bytes); });
}

ncclResult_t ncclAllReduce(
    const void* source, void* target, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
    ncclComm_t comm, cudaStream_t stream) {
  if (reduction != ncclSum && reduction != ncclAvg) {
    return refuse("the stand-in only sums and averages");
  }
  size_t bytes = count * kTypes.at(type).bytes;
  return perform({"ncclAllReduce", source, bytes, target, bytes}, *comm, stream, [&] {
    std::vector<char> rows(bytes * comm->size());
    gather(*comm, source, rows.data(), bytes);
    int divisor = reduction == ncclAvg ? comm->size() : 1;
    kTypes.at(type).sum_rows(rows.data(), comm->size(), count, divisor, target);
  });
}

ncclResult_t ncclReduceScatter(
    const void* source, void* target, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
    ncclComm_t comm, cudaStream_t stream) {
  if (reduction != ncclSum) {
    return refuse("the stand-in scatters only sums");
  }
  size_t share = count * kTypes.at(type).bytes;
  size_t bytes = share * comm->size();
  return perform({"ncclReduceScatter", source, bytes, target, share}, *comm, stream, [&] {
    std::vector<char> rows(bytes * comm->size());
    std::vector<char> sums(bytes);
    gather(*comm, source, rows.data(), bytes);
    kTypes.at(type).sum_rows(rows.data(), comm->size(), count * comm->size(), 1, sums.data());
    std::memcpy(target, sums.data() + share * comm->rank, share);
  });
}

ncclResult_t ncclBroadcast(
    const void* source, void* target, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
    cudaStream_t stream) {
  size_t bytes = count * kTypes.at(type).bytes;
  return perform({"ncclBroadcast", source, bytes, target, bytes}, *comm, stream, [&] {
    broadcast(*comm, source, target, bytes, root);
  });
}

ncclResult_t ncclBcast(
    void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
    cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

// For standin.py.

void standin_set_nccl_fault(int wanted) { fault = wanted; }

const char* standin_take_nccl_journal() {
  static std::string taken;
  std::lock_guard lock(journal_mutex);
  taken = std::move(journal);
  journal.clear();
  return taken.c_str();
}

}  // extern "C"
