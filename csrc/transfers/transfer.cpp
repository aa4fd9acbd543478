#include "transfers/transfer.h"

#include <algorithm>

#include "kernels/stream.h"

namespace stateless::transfers {
namespace {

constexpr size_t kSmallestPiece = 16 << 10;

size_t whole_lines(size_t bytes) { return (bytes + shm::kLine - 1) / shm::kLine * shm::kLine; }

}  // namespace

bool fits(const Call& a, const char* a_text, const Call& b, const char* b_text) {
  return a.count == b.count && a.dtype == b.dtype && a.has_text == b.has_text &&
         (!a.has_text || std::strcmp(a_text, b_text) == 0);
}

Transfer::Transfer(shm::Segment& segment, const Request& request)
    : segment_(&segment),
      request_(&request),
      sends_(request.call.operation == Operation::kSend),
      channel_(sends_ ? &segment.channel(segment.rank(), peer())
                      : &segment.channel(peer(), segment.rank())),
      bytes_(request.call.count * size_of(request.call.dtype)),
      ring_total_(bytes_ <= shm::kInlineBytes ? 0 : whole_lines(bytes_)) {}

bool Transfer::step() {
  bool worked = number_ == 0;
  if (worked) post();
  if (!matched_) worked |= match();
  worked |= move_piece();
  if (segment_->faulted() && !survives_fault()) throw segment_->fault(/*needs_all=*/false);
  return worked;
}

void Transfer::post() {
  if (segment_->faulted()) throw segment_->fault(/*needs_all=*/false);
  segment_->note_cpu();
  number_ = ++ours().transfers;
  if (ring_total_ != 0) start_ = ours().position;

  shm::Envelope& own = envelope(ours());
  const std::string& text = request_->text;
  if (request_->call.has_text) std::memcpy(own.text, text.c_str(), text.size() + 1);
  if (sends_ && ring_total_ == 0) std::copy_n(request_->input, bytes_, own.payload);
  own.call = request_->call;
  own.step = number_;
  segment_->wake(peer());
}

bool Transfer::match() {
  if (!peer_has_posted()) return false;
  const shm::Envelope& other = envelope(theirs());
  if (!fits(request_->call, request_->text.c_str(), other.call, other.text)) throw *find_mismatch();
  if (!sends_ && ring_total_ == 0) std::copy_n(other.payload, bytes_, request_->output);
  return matched_ = true;
}

std::optional<Fault> Transfer::find_mismatch() const {
  if (number_ == 0 || !peer_has_posted()) return std::nullopt;
  const shm::Envelope& send = envelope(channel_->sender);
  const shm::Envelope& recv = envelope(channel_->receiver);
  if (fits(send.call, send.text, recv.call, recv.text)) return std::nullopt;
  return Fault::mismatch(recv.call.root, describe(send.call, send.text), send.call.root,
                         describe(recv.call, recv.text));
}

size_t Transfer::movable() const {
  if (moved_ == ring_total_ || !(sends_ || matched_)) return 0;
  const uint64_t limit = theirs().position + (sends_ ? segment_->ring_bytes() : 0);
  return std::min<size_t>(limit - (start_ + moved_), ring_total_ - moved_);
}

bool Transfer::move_piece() {
  size_t piece = movable();
  if (piece == 0) return false;
  // Several pieces to the message and to the ring, so that the two copies overlap.
  const size_t ring = segment_->ring_bytes();
  const size_t at = (start_ + moved_) % ring;
  const size_t stride = whole_lines(std::min(std::max(bytes_ / 8, kSmallestPiece), ring / 4));
  piece = std::min({piece, stride, ring - at});

  std::byte* place = channel_->ring() + at;
  const size_t unpadded = std::min(piece, bytes_ - moved_);
  if (sends_) {
    std::memcpy(place, request_->input + moved_, unpadded);
  } else if (bytes_ >= kernels::kStreamingBytes) {
    kernels::stream_copy(request_->output + moved_, place, unpadded);
  } else {
    std::memcpy(request_->output + moved_, place, unpadded);
  }
  moved_ += piece;
  ours().position = start_ + moved_;
  segment_->wake(peer());
  return true;
}

bool Transfer::stuck() const {
  return number_ != 0 && !done() && (matched_ || !peer_has_posted()) && movable() == 0;
}

bool Transfer::survives_fault() const {
  const bool deliverable =
      peer_has_posted() && !find_mismatch() && channel_->sender.position >= start_ + ring_total_;
  uint64_t undecided = 0;
  channel_->first_failed.compare_exchange_strong(undecided, deliverable ? number_ + 1 : number_);
  return number_ < channel_->first_failed;
}

}  // namespace stateless::transfers
