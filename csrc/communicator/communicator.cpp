#include "communicator/communicator.h"

#include <cstdlib>
#include <stdexcept>
#include <utility>

namespace stateless {
namespace {

// Rank 0 cannot sleep on its sockets and on the futex at once, so it looks at the latter this
// often.
constexpr os::Duration kServeInterval = std::chrono::milliseconds(25);

[[noreturn]] void refuse(const std::string& reason) { throw std::invalid_argument(reason); }

}  // namespace

Communicator::Communicator(const UniqueId& id, int rank, int size, bool blocking)
    : id_(id), rank_(rank), size_(size), blocking_(blocking) {
  if (!id.valid()) refuse("the unique id was not made by the host library's ncclGetUniqueId");
  if (size < 1 || size > kMaxRanks) {
    refuse("nranks is " + std::to_string(size) + ", but must be from 1 to " +
           std::to_string(kMaxRanks));
  }
  if (rank < 0 || rank >= size) {
    refuse("rank " + std::to_string(rank) + " is out of range for nranks=" + std::to_string(size));
  }
  if (rank != 0) applicant_.emplace(id, rank, size);
}

std::vector<int> Communicator::awaited_ranks() const {
  return ranks_ ? ranks_->missing_ranks() : std::vector<int>{0};
}

void Communicator::label_next_call(std::string_view label) {
  if (label.size() >= label_.size()) refuse("a label has at most 31 characters");
  label_ = {};
  label.copy(label_.data(), label.size());
  has_label_ = !label.empty();
}

void Communicator::check(const Call& call, const void* input, const void* output) const {
  if (state_ == State::kPending) {
    refuse("earlier work is still in progress; poll ncclCommGetAsyncError until it ends");
  }
  if (finalized_) refuse("the communicator has been finalized");
  if (call.root < 0 || call.root >= size_) {
    refuse("root " + std::to_string(call.root) +
           " is out of range for nranks=" + std::to_string(size_));
  }
  ptrdiff_t total;
  if (__builtin_mul_overflow(call.count, size_of(call.dtype) * size_, &total)) {
    refuse("count " + std::to_string(call.count) + " is larger than any buffer");
  }
  const bool reads = call.operation != Operation::kBroadcast || call.root == rank_;
  if (call.count != 0 && (!output || (reads && !input))) refuse("a buffer is NULL");
}

void Communicator::start(Call call, const void* input, void* output) {
  // A label that only repeats the dtype's name must match a peer that gave none.
  call.labelled =
      std::exchange(has_label_, false) && std::strcmp(label_.data(), name_of(call.dtype)) != 0;
  if (state_ == State::kBroken) return;
  check(call, input, output);
  state_ = State::kPending;
  runner_->start(call, label_, input, output);
}

void Communicator::advance(os::Duration limit) {
  try {
    while (state_ == State::kPending) {
      os::TimeSlice slice(blocking_ ? std::chrono::seconds(1) : limit);
      if (initialized_ ? runner_->advance(slice) : advance_init(slice)) state_ = State::kIdle;
      if (!blocking_) break;
    }
  } catch (const Fault& fault) {
    break_with(fault);
  } catch (const std::exception& error) {
    break_with({Cause::kSystem, {}, "rank " + std::to_string(rank_) + ": " + error.what()});
  }
}

// Init ends with a step of its own, which makes it fail and complete like any collective.
void Communicator::attach(shm::Ticket ticket) {
  ranks_.emplace(std::move(ticket), rank_, size_);
  ranks_->post(Call{}, Label{});
  runner_.emplace(*ranks_, kernels::choose_level(std::getenv("STATELESS_PG_SIMD")));
}

bool Communicator::advance_init(os::TimeSlice& slice) {
  if (applicant_) {
    std::optional<shm::Ticket> ticket = applicant_->apply(slice);
    if (!ticket) return false;
    applicant_.reset();
    attach(std::move(*ticket));
  } else if (!ranks_) {
    if (size_ > 1) reception_.emplace(id_);
    attach(shm::Segment::create(size_));
  }
  while (reception_ && reception_->open()) {
    const bool undisturbed = reception_->serve(*ranks_, std::min(slice.left(), kServeInterval));
    os::TimeSlice glance({});
    if (ranks_->wait(glance)) break;
    if (!undisturbed || slice.over()) return false;
  }
  if (!ranks_->wait(slice)) return false;
  ranks_->adapt_to_cpus();
  initialized_ = true;
  return true;
}

void Communicator::break_with(const Fault& fault) {
  state_ = State::kBroken;
  fault_ = fault;
  applicant_.reset();
  if (ranks_) ranks_->report(fault);  // news only if it arose on this rank
}

void Communicator::abort() {
  if (!ranks_) return;
  ranks_->abort();
  // Ranks that have already called would otherwise see only a closed socket, and not the cause.
  if (reception_ && reception_->open()) reception_->serve(*ranks_, {});
}

}  // namespace stateless
