#include "communicator/bootstrap.h"

#include <algorithm>
#include <utility>

#include "os/socket.h"

namespace stateless {
namespace {

constexpr os::Duration kLongestRetry = std::chrono::milliseconds(10);

// These two keep their layout across protocol versions, so that a clash can be reported.
struct Hello {
  os::Token secret;
  uint32_t version;
  int32_t rank;
  int32_t size;
};

struct Reply {
  os::Token key;      // with the ticket's descriptor attached
  char refusal[240];  // otherwise
};

std::string full_marker_name(const UniqueId& id) { return id.socket_name() + "-full"; }

std::string claimed_twice(int rank) {
  return "rank " + std::to_string(rank) + " was claimed twice, or the unique id was used before";
}

bool equal_in_constant_time(const os::Token& a, const os::Token& b) {
  unsigned difference = 0;
  for (size_t i = 0; i < a.size(); ++i) difference |= a[i] ^ b[i];
  return difference == 0;
}

// Empty if the claim fits.
std::string objection_to(const Hello& hello, const shm::Segment& segment) {
  const std::string who = "rank " + std::to_string(hello.rank);
  if (hello.version != shm::kProtocolVersion) {
    return who + " and rank 0 have loaded different versions of the host library";
  }
  if (hello.size != segment.size()) {
    return "rank 0 has nranks=" + std::to_string(segment.size()) + " but " + who +
           " has nranks=" + std::to_string(hello.size);
  }
  if (hello.rank < 0 || hello.rank >= segment.size()) return who + " is out of range";
  return segment.member(hello.rank).admitted ? claimed_twice(hello.rank) : "";
}

}  // namespace

Reception::Reception(const UniqueId& id) : id_(id), listener_(os::listen_on(id.socket_name())) {
  if (!listener_ || os::marker_is_raised(full_marker_name(id))) {
    throw Fault(Cause::kRefused, {}, claimed_twice(0));
  }
}

bool Reception::wait(os::Duration timeout) const {
  std::vector<int> fds = {listener_.get()};
  for (const os::Descriptor& caller : callers_) fds.push_back(caller.get());
  return os::wait_readable(fds, timeout);
}

void Reception::serve(shm::Segment& segment) {
  for (auto caller = callers_.begin(); caller != callers_.end();) {
    caller = answer(*caller, segment) ? callers_.erase(caller) : caller + 1;
  }
  while (os::Descriptor caller = os::accept_from(listener_)) {
    if (os::peer_is_same_user(caller) && !answer(caller, segment)) {
      callers_.push_back(std::move(caller));
    }
  }
  if (admitted_ == segment.size()) {
    full_marker_ = os::raise_marker(full_marker_name(id_));
    listener_ = {};
    callers_.clear();
  }
}

// False if the caller has not spoken yet.
bool Reception::answer(const os::Descriptor& caller, shm::Segment& segment) {
  Hello hello;
  const os::Received received = os::receive_message(caller, &hello, sizeof hello);
  if (received != os::Received::kMessage) return received == os::Received::kClosed;

  Reply reply{};
  std::string refusal;
  shm::Ticket ticket{};
  if (!equal_in_constant_time(hello.secret, id_.secret)) {
    refusal = "the unique id differs from rank 0's";  // a stranger must not break the communicator
  } else if (refusal = objection_to(hello, segment); !refusal.empty()) {
    segment.report({Cause::kRefused, {}, refusal});
  } else {
    ticket = segment.admit(hello.rank);
    reply.key = ticket.key;
    ++admitted_;
  }
  refusal.copy(reply.refusal, sizeof reply.refusal - 1);
  // The lock travels inside the socket, so it is dropped even if the caller dies before reading.
  os::send_message(caller, &reply, sizeof reply, ticket.file);
  return true;
}

std::optional<shm::Ticket> Applicant::apply() {
  if (!socket_ && os::Clock::now() >= next_try_ && !connect()) {
    next_try_ = os::Clock::now() + retry_after_;
    retry_after_ = std::min(retry_after_ * 2, kLongestRetry);
  }
  return socket_ ? collect() : std::nullopt;
}

bool Applicant::wait(os::Duration timeout) const {
  if (socket_) return os::wait_readable({socket_.get()}, timeout);
  return os::wait_readable({}, std::min(timeout, next_try_ - os::Clock::now()));
}

bool Applicant::connect() {
  socket_ = os::connect_to(id_.socket_name());
  if (!socket_) {
    throw_if_full();
    return false;
  }
  if (!os::peer_is_same_user(socket_)) {
    throw Fault(Cause::kRefused, {},
                "rank 0 runs as another user than rank " + std::to_string(rank_));
  }
  const Hello hello{id_.secret, shm::kProtocolVersion, rank_, size_};
  os::send_message(socket_, &hello, sizeof hello);
  return true;
}

std::optional<shm::Ticket> Applicant::collect() {
  Reply reply;
  os::Descriptor file;
  const os::Received received = os::receive_message(socket_, &reply, sizeof reply, &file);
  if (received == os::Received::kNothingYet) return {};
  if (received == os::Received::kClosed) {
    throw_if_full();
    throw Fault::peers_lost({0});
  }
  reply.refusal[sizeof reply.refusal - 1] = '\0';
  if (!file) throw Fault(Cause::kRefused, {}, reply.refusal);
  return shm::Ticket{std::move(file), reply.key};
}

void Applicant::throw_if_full() const {
  if (os::marker_is_raised(full_marker_name(id_))) {
    throw Fault(Cause::kRefused, {}, claimed_twice(rank_) + ", or the ranks differ in nranks");
  }
}

}  // namespace stateless
