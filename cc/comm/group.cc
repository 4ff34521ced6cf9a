#include "cc/comm/group.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <climits>
#include <cstdio>
#include <cstring>
#include <ctime>
#include <utility>

namespace meshwright::comm {

// The segment starts as zeros, which is the initial state of all that is in it.
struct alignas(kLineBytes) Group::Header {
  std::atomic<uint32_t> failing;  // set by the one rank that may write `reason`
  std::atomic<uint32_t> failed;   // set once it has
  char reason[1016];
};

struct Group::Member {
  alignas(kLineBytes) std::atomic<int64_t> round;
  std::atomic<uint32_t> bell;      // the futex on which others wait for this rank
  std::atomic<uint32_t> sleepers;  // how many do
  alignas(kLineBytes) char calls[2][kCallBytes];
};

namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

static_assert(std::atomic<int64_t>::is_always_lock_free);

void Relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

// Waking from a futex takes tens of microseconds, so a peer that is nearly there is spun for.
// Yielding covers the case where the system has put it on this very core.
bool SpinUntil(const std::atomic<int64_t>& counter, int64_t value) {
  const Clock::time_point end = Clock::now() + 200us;
  do {
    for (int turn = 0; turn < 128; ++turn) {
      if (counter.load(std::memory_order_acquire) >= value) return true;
      Relax();
    }
    sched_yield();
  } while (Clock::now() < end);
  return false;
}

constexpr std::chrono::nanoseconds kPollInterval = 50ms;

void Sleep(std::atomic<uint32_t>& bell, uint32_t seen) {
  const timespec longest{0, kPollInterval.count()};
  syscall(SYS_futex, &bell, FUTEX_WAIT, seen, &longest, nullptr, 0);
}

void Ring(std::atomic<uint32_t>& bell) {
  ++bell;
  syscall(SYS_futex, &bell, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

}  // namespace

Group::Group(Segment segment, GroupOptions options)
    : segment_(std::move(segment)), options_(std::move(options)) {
  const int64_t members = sizeof(Header);
  const int64_t channels = members + size() * sizeof(Member);
  const int64_t cells = channels + int64_t{size()} * size() * sizeof(Channel);
  std::byte* start = mapping_.Cover(segment_, 0, cells + 2 * cell_bytes() * size() * size());
  header_ = reinterpret_cast<Header*>(start);
  members_ = reinterpret_cast<Member*>(start + members);
  channels_ = reinterpret_cast<Channel*>(start + channels);
  cells_ = start + cells;
  segment_.Claim(rank());
}

std::string Group::Name(int rank) const {
  return "rank " + std::to_string(options_.world_ranks[rank]);
}

void Group::Begin(std::string_view call) {
  ThrowIfFailed();
  call_ = call.substr(0, kCallBytes - 1);
}

void Group::Meet() {
  const int64_t side = ++round_ % 2;
  Member& own = members_[rank()];
  // Rewriting the same words would take their cache line from the peers.
  if (call_ != own.calls[side]) std::memcpy(own.calls[side], call_.c_str(), call_.size() + 1);
  Publish(own.round, round_);
  for (int peer = 0; peer < size(); ++peer) {
    Await(peer, members_[peer].round, round_);
    const char* other = members_[peer].calls[side];
    if (call_ != other) {
      Fail(Name(rank()) + " called " + call_ + ", but " + Name(peer) + " called " + other);
    }
  }
}

// The store here and the increment in Await are sequentially consistent, so either the publisher
// sees the sleeper, or the sleeper sees the value.
void Group::Publish(std::atomic<int64_t>& counter, int64_t value) {
  counter.store(value);
  Member& own = members_[rank()];
  if (own.sleepers.load() != 0) Ring(own.bell);
}

void Group::Await(int peer, const std::atomic<int64_t>& counter, int64_t value) {
  if (counter.load(std::memory_order_acquire) >= value) return;
  if (options_.spin && SpinUntil(counter, value)) return;
  Member& member = members_[peer];
  const Clock::time_point start = Clock::now();
  Clock::time_point next_poll = start + kPollInterval;
  bool is_first_poll = true;
  while (true) {
    ++member.sleepers;
    const uint32_t bell = member.bell.load();
    if (counter.load() < value) Sleep(member.bell, bell);
    --member.sleepers;
    if (counter.load() >= value) return;
    const Clock::time_point now = Clock::now();
    if (now < next_poll) continue;
    next_poll = now + kPollInterval;

    // The counter is read again afterwards, since a peer may publish it and leave at once.
    const bool timed_out = std::chrono::duration<double>(now - start).count() > options_.timeout;
    std::string trouble = Diagnose(peer, timed_out);
    if (trouble.empty()) trouble = Poll(peer, std::exchange(is_first_poll, false));
    if (counter.load() >= value) return;
    ThrowIfFailed();
    if (!trouble.empty()) Throw(options_.report(trouble));
  }
}

std::string Group::Poll(int peer, bool is_first) {
  try {
    return options_.poll(call_, peer, is_first);
  } catch (...) {
    Record(Name(rank()) + " was interrupted in " + call_);
    throw;
  }
}

// Why `peer`, for which this rank waits, will not come; or nothing.
std::string Group::Diagnose(int peer, bool timed_out) const {
  std::string late;
  for (int other = 0; other < size(); ++other) {
    if (other == rank()) continue;
    const bool gone = !segment_.IsClaimed(other);
    if (other != peer && members_[other].round.load() >= round_) continue;
    if (gone) return Name(other) + " died or left";
    late += (late.empty() ? "" : " and ") + Name(other);
  }
  // A peer can be a round ahead only if it waits for this rank, which then waits for a message.
  if (members_[peer].round.load() > round_) {
    return Name(rank()) + " waits for a " + call_ + ", but " + Name(peer) + " called " +
           members_[peer].calls[(round_ + 1) % 2];
  }
  if (!timed_out) return "";
  char seconds[32];
  std::snprintf(seconds, sizeof(seconds), "%g", options_.timeout);
  return late + " did not join within " + seconds + " s";
}

void Group::Record(const std::string& reason) {
  if (header_->failing.exchange(1) != 0) return;
  std::snprintf(header_->reason, sizeof(header_->reason), "%s", reason.c_str());
  header_->failed.store(1);
}

void Group::ThrowIfFailed() const {
  if (header_->failed.load(std::memory_order_acquire) != 0) throw GroupFailure(header_->reason);
}

// What ranks disagree on says more than any earlier failure of the job.
void Group::Fail(const std::string& reason) {
  options_.report(reason);
  Throw(reason);
}

void Group::Throw(const std::string& reason) {
  Record(reason);
  ThrowIfFailed();  // so that all ranks tell the same story
  throw GroupFailure(reason);
}

}  // namespace meshwright::comm
