#pragma once

#include <sys/random.h>

#include <array>
#include <cerrno>
#include <cstdint>

#include "os/descriptor.h"

namespace stateless::os {

using Token = std::array<uint8_t, 16>;

inline Token random_token() {
  Token token;
  // The kernel fills a request this small entirely or not at all.
  while (::getrandom(token.data(), token.size(), 0) < 0) {
    if (errno != EINTR) throw_errno("getrandom");
  }
  return token;
}

}  // namespace stateless::os
