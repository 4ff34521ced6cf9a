// One rank's view of a group in shared memory: the layout, the rounds, waiting and failing.
//
// A collective is a series of rounds. In each, a rank fills its own cells, calls Meet, and reads
// its peers' cells. Rounds alternate between two sets of cells, so one meeting a round is enough:
// whoever has come to round n + 1 has finished reading round n, which round n + 2 overwrites.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "cc/comm/segment.h"

namespace meshwright::comm {

// Why a call cannot complete. The first one in a group ends every rank's present and later calls.
class GroupFailure : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct GroupOptions {
  std::vector<int> world_ranks;  // how messages name the ranks
  int rank;
  int64_t cell_bytes;  // a multiple of kLineBytes, and the same on every rank
  double timeout;      // seconds for each wait
  bool spin;           // whether this rank has a core to itself
  // Called now and then during a long wait for `peer`. It may end the wait by returning a reason,
  // or by throwing.
  std::function<std::string(const std::string& call, int peer, bool is_first)> poll;
  // Told of a failure that this rank has found. Returns an earlier one of the job's, or the same.
  std::function<std::string(const std::string& reason)> report;
};

constexpr int64_t kLineBytes = 128;  // two lines where lines are prefetched in pairs
constexpr int64_t kCallBytes = 128;  // for the words that describe a call, with their terminator

// The counters of the messages from one rank to another. Positions only ever grow.
struct Channel {
  alignas(kLineBytes) std::atomic<int64_t> written;
  std::atomic<int64_t> origin;  // the position that is at the start of the channel's log
  alignas(kLineBytes) std::atomic<int64_t> read;
  std::atomic<int64_t> messages_read;
};

// Not for use from several threads at once.
class Group {
 public:
  // Each channel has this much of the segment's address space for its log.
  static constexpr int64_t kLogBytes = int64_t{1} << 40;
  static int64_t SegmentBytes(int size) { return (int64_t{size} * size + 1) * kLogBytes; }

  // All ranks must have been constructed before any of them waits.
  Group(Segment segment, GroupOptions options);

  int rank() const { return options_.rank; }
  int size() const { return static_cast<int>(options_.world_ranks.size()); }
  int64_t cell_bytes() const { return options_.cell_bytes; }
  const Segment& segment() const { return segment_; }
  std::string Name(int rank) const;

  // Starts a call. Ranks that meet within it must have passed the same words.
  void Begin(std::string_view call);
  const std::string& call() const { return call_; }

  // A rank has one cell for each rank. `Outgoing` is for the coming round, `Incoming` for the last.
  std::byte* Outgoing(int index) const { return Cell(rank(), round_ + 1, index); }
  const std::byte* Incoming(int owner, int index) const { return Cell(owner, round_, index); }
  void Meet();

  Channel& channel(int source, int destination) const {
    return channels_[source * size() + destination];
  }
  int64_t LogOffset(int source, int destination) const {
    return (int64_t{source} * size() + destination + 1) * kLogBytes;
  }

  // Sets one of this rank's counters, and wakes whoever waits for it.
  void Publish(std::atomic<int64_t>& counter, int64_t value);
  // Waits until a counter that `peer` publishes has reached `value`.
  void Await(int peer, const std::atomic<int64_t>& counter, int64_t value);

  [[noreturn]] void Fail(const std::string& reason);

 private:
  struct Header;
  struct Member;

  std::byte* Cell(int owner, int64_t round, int index) const {
    return cells_ + ((owner * 2 + round % 2) * size() + index) * cell_bytes();
  }
  std::string Diagnose(int peer, bool timed_out) const;
  std::string Poll(int peer, bool is_first);
  [[noreturn]] void Throw(const std::string& reason);
  void Record(const std::string& reason);
  void ThrowIfFailed() const;

  Segment segment_;
  GroupOptions options_;
  Mapping mapping_;
  Header* header_;
  Member* members_;
  Channel* channels_;
  std::byte* cells_;
  int64_t round_ = 0;  // the last that this rank came to
  std::string call_;
};

}  // namespace meshwright::comm
