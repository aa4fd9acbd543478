#include "os/socket.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <utility>

namespace stateless::os {
namespace {

// Makes a socket and binds or connects it. Empty if that fails with one of the two errors given.
template <class Attach>
Descriptor open_socket(int type, const std::string& name, Attach attach, int expected,
                       int also_expected = 0) {
  auto socket =
      Descriptor::adopt([&] { return ::socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0); });
  if (!socket) throw_errno("creating a Unix socket");
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  const size_t length = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  if (attach(socket.get(), reinterpret_cast<sockaddr*>(&address), size) == 0) return socket;
  if (errno != expected && errno != also_expected) throw_errno("attaching a Unix socket");
  return {};
}

// One message, with room for one descriptor.
struct Envelope {
  Envelope(void* data, size_t bytes, bool with_descriptor) : body{data, bytes} {
    header.msg_iov = &body;
    header.msg_iovlen = 1;
    if (!with_descriptor) return;
    header.msg_control = control;
    header.msg_controllen = sizeof control;
  }

  iovec body;
  msghdr header{};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))]{};
};

}  // namespace

Descriptor listen_on(const std::string& name) {
  Descriptor socket = open_socket(SOCK_SEQPACKET, name, ::bind, EADDRINUSE);
  if (socket && ::listen(socket.get(), SOMAXCONN) != 0) throw_errno("listen");
  return socket;
}

Descriptor connect_to(const std::string& name) {
  return open_socket(SOCK_SEQPACKET, name, ::connect, ECONNREFUSED, EAGAIN);
}

Descriptor accept_from(const Descriptor& listener) {
  auto socket = Descriptor::adopt(
      [&] { return ::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK); });
  if (!socket && errno != EAGAIN && errno != ECONNABORTED) throw_errno("accepting a rank");
  return socket;
}

bool peer_is_same_user(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return ::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == ::geteuid();
}

Descriptor raise_marker(const std::string& name) {
  Descriptor socket = open_socket(SOCK_DGRAM, name, ::bind, EADDRINUSE);
  if (socket) ::shutdown(socket.get(), SHUT_RD);  // nobody can queue data on it
  return socket;
}

bool marker_is_raised(const std::string& name) {
  return static_cast<bool>(open_socket(SOCK_DGRAM, name, ::connect, ECONNREFUSED));
}

void send_message(const Descriptor& socket, const void* data, size_t bytes,
                  const Descriptor& attachment) {
  Envelope envelope(const_cast<void*>(data), bytes, static_cast<bool>(attachment));
  if (cmsghdr* part = CMSG_FIRSTHDR(&envelope.header)) {
    const int fd = attachment.get();
    part->cmsg_level = SOL_SOCKET;
    part->cmsg_type = SCM_RIGHTS;
    part->cmsg_len = CMSG_LEN(sizeof fd);
    std::memcpy(CMSG_DATA(part), &fd, sizeof fd);
  }
  if (::sendmsg(socket.get(), &envelope.header, MSG_NOSIGNAL) >= 0) return;
  if (errno != EPIPE && errno != ECONNRESET) throw_errno("sending to a rank");
}

Received receive_message(const Descriptor& socket, void* data, size_t bytes,
                         Descriptor* attachment) {
  Envelope envelope(data, bytes, attachment != nullptr);
  ssize_t length = -1;
  Descriptor attached = Descriptor::adopt([&] {
    length = ::recvmsg(socket.get(), &envelope.header, MSG_CMSG_CLOEXEC);
    // Linux looks for a message and then for a close, so a peer that sends and closes in between
    // reads as closed while its message is still queued.
    if (length == 0) {
      if (attachment) envelope.header.msg_controllen = sizeof envelope.control;
      length = ::recvmsg(socket.get(), &envelope.header, MSG_CMSG_CLOEXEC);
    }
    const cmsghdr* part = length > 0 ? CMSG_FIRSTHDR(&envelope.header) : nullptr;
    int fd = -1;
    if (part && part->cmsg_type == SCM_RIGHTS) std::memcpy(&fd, CMSG_DATA(part), sizeof fd);
    return fd;
  });
  if (length < 0 && errno == EAGAIN) return Received::kNothingYet;
  const int flags = envelope.header.msg_flags;
  if (length != static_cast<ssize_t>(bytes) || (flags & MSG_TRUNC)) return Received::kClosed;
  if (!attachment) return Received::kMessage;
  if (flags & MSG_CTRUNC) {  // the kernel's only sign that our descriptor table is full
    errno = EMFILE;
    throw_errno("receiving shared memory");
  }
  *attachment = std::move(attached);
  return Received::kMessage;
}

}  // namespace stateless::os
