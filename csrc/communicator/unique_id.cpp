#include "communicator/unique_id.h"

namespace stateless {
namespace {

constexpr std::array<char, 16> kMagic = {"stateless_host"};

}  // namespace

UniqueId UniqueId::generate() { return {kMagic, os::random_token(), os::random_token()}; }

bool UniqueId::valid() const { return magic == kMagic; }

std::string UniqueId::socket_name() const {
  constexpr char kDigits[] = "0123456789abcdef";
  std::string text = "stateless_pg-";
  for (const uint8_t byte : name) text += {kDigits[byte >> 4], kDigits[byte & 15]};
  return text;
}

}  // namespace stateless
