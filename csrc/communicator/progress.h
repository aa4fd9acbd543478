// Carries pending work on, and decides how to pass the time when there is none to do.
//
// A rank spins, then yields, and then sleeps on the futexes of all its pending communicators. It
// skips the spin if the ranks outnumber their CPUs, or if the peer that it awaits last ran on its
// own core. Under a cgroup quota too small for the ranks, it only yields briefly.
#pragma once

#include "communicator/communicator.h"

namespace stateless {

// Works on all the communicators together until none is pending, or until about `limit` has passed
// or a signal interrupts a sleep, or one of them is woken.
void make_progress(Communicator* const* communicators, size_t count, os::Duration limit);

}  // namespace stateless
