// Non-blocking message sockets in the abstract Unix namespace, which leaves nothing on disk.
#pragma once

#include <cstddef>
#include <string>

#include "os/descriptor.h"

namespace stateless::os {

// Empty if the name is taken.
Descriptor listen_on(const std::string& name);
// Empty if nobody listens, or the listener's queue is full.
Descriptor connect_to(const std::string& name);
// Empty if nobody is waiting.
Descriptor accept_from(const Descriptor& listener);
bool peer_is_same_user(const Descriptor& socket);

// A name that others can see for as long as the descriptor is open, at no work for its owner.
Descriptor raise_marker(const std::string& name);
bool marker_is_raised(const std::string& name);

// A message to a peer that has gone is dropped.
void send_message(const Descriptor& socket, const void* data, size_t bytes,
                  const Descriptor& attachment = {});

enum class Received { kMessage, kNothingYet, kClosed };
// A message of another size counts as kClosed.
Received receive_message(const Descriptor& socket, void* data, size_t bytes,
                         Descriptor* attachment = nullptr);

}  // namespace stateless::os
