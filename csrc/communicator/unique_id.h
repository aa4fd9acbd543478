// The contents of an ncclUniqueId. It is only data, so an id that is never used costs nothing.
#pragma once

#include <string>

#include "os/random.h"

namespace stateless {

struct UniqueId {
  static UniqueId generate();

  // False for bytes that generate() did not make, such as an id from NVIDIA's library.
  bool valid() const;
  std::string socket_name() const;

  std::array<char, 16> magic;
  os::Token name;  // public: anyone on the host can list socket names
  os::Token secret;
};

}  // namespace stateless
