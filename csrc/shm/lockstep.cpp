#include "shm/lockstep.h"

namespace stateless::shm {
namespace {

bool same_text(const Mailbox& a, const Mailbox& b) {
  return !a.call.has_text || std::strcmp(a.text, b.text) == 0;
}

}  // namespace

void Lockstep::post(const Call& call, const std::string& text) {
  ++step_;
  call_ = call;
  posted_ = 0;
  agreed_ = true;
  segment_.note_cpu();

  Mailbox& mailbox = segment_.mailbox(rank(), step_);
  if (call.has_text) std::memcpy(mailbox.text, text.c_str(), text.size() + 1);
  mailbox.call = call;
  mailbox.step = step_;
  // Only the post that completes a step is worth waking for, and the last poster sees all others.
  if (segment_.header().sleepers != 0 && all_posted()) segment_.wake_all();
}

bool Lockstep::all_posted() {
  for (; posted_ < size(); ++posted_) {
    if (posted_ == rank()) continue;
    if (!has_posted(posted_, step_)) return false;
    const Mailbox& theirs = segment_.mailbox(posted_, step_);
    agreed_ &= theirs.call == call_ && same_text(theirs, segment_.mailbox(rank(), step_));
  }
  return true;
}

bool Lockstep::ready() {
  const bool complete = all_posted();
  if (!agreed_) segment_.report(*find_mismatch(step_));
  if (!segment_.faulted()) return complete;
  if (step_ < segment_.first_failed_step() && all_posted() && agreed_) return true;
  throw segment_.fault(/*needs_all=*/true);
}

void Lockstep::inspect() {
  // all_posted() stops at the first late rank, and those behind it may already disagree.
  if (const auto mismatch = find_mismatch(step_)) return segment_.report(*mismatch);
  // In this order: a peer that completed the call before it left has seen every post.
  if (segment_.header().someone_left && !all_posted()) {
    segment_.report(Fault::peers_lost(segment_.gone_ranks()));
  }
}

void Lockstep::report_mismatch() {
  for (const uint64_t step : {step_, step_ + 1}) {
    if (const auto mismatch = find_mismatch(step)) return segment_.report(*mismatch);
  }
}

std::vector<int> Lockstep::missing_ranks() const {
  std::vector<int> missing;
  for (int peer = 0; peer < size(); ++peer) {
    if (!has_posted(peer, step_)) missing.push_back(peer);
  }
  return missing;
}

// Safe for our current step and the next: their mailboxes are not reused until we post again.
std::optional<Fault> Lockstep::find_mismatch(uint64_t step) const {
  int first = -1;
  for (int peer = 0; peer < size(); ++peer) {
    if (!has_posted(peer, step)) continue;
    if (first < 0) first = peer;
    const Mailbox& a = segment_.mailbox(first, step);
    const Mailbox& b = segment_.mailbox(peer, step);
    if (a.call == b.call && same_text(a, b)) continue;
    return Fault::mismatch(first, describe(a.call, a.text), peer, describe(b.call, b.text));
  }
  return std::nullopt;
}

}  // namespace stateless::shm
