// Carries pending work on, and decides how to pass the time when there is none to do.
#pragma once

#include "communicator/communicator.h"

namespace stateless {

// Works on all the communicators together until none is pending, or until about `limit` has passed
// or a signal interrupts a sleep.
void make_progress(Communicator* const* communicators, size_t count, os::Duration limit);

}  // namespace stateless
