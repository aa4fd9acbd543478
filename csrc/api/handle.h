// What an ncclComm_t points to: a communicator, and what only the C API keeps about it.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "api/abi.h"
#include "communicator/communicator.h"

namespace stateless::api {

class Group;

using ErrorText = char[sizeof(Fault::text) + 64];

struct PreMulSum {
  ncclDataType_t dtype;
  Factor factor;
};

struct Registration {
  enum Kind { kBuffer, kWindow } kind;
  void* buffer;
};

}  // namespace stateless::api

struct ncclComm : stateless::Communicator {
  template <class Source>
  ncclComm(const Source& source, bool blocking) : Communicator(source), blocking(blocking) {}

  const bool blocking;
  // These two change nothing, and are kept for callers that ask.
  int device = 0;
  bool suspended = false;
  // The group that it last took part in, until it is seen to be over. See group.h.
  std::shared_ptr<stateless::api::Group> group;
  std::string next_label;
  std::map<ncclRedOp_t, stateless::api::PreMulSum> operators;
  std::map<void*, std::unique_ptr<stateless::api::Registration>> registrations;
  stateless::api::ErrorText last_error = {};
};
