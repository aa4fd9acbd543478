#include "os/shared_file.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <string>

namespace stateless::os {
namespace {

constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack

struct Region {
  void* address;
  size_t bytes;
  int users;
};

// Guarded by hold_forks(). Never freed, for the sake of threads that outlive main().
auto& regions = *new std::map<Token, Region>;

// MADV_DONTFORK would do this too, but emulators accept it and do nothing.
[[maybe_unused]] const int fork_hook = ::pthread_atfork(nullptr, nullptr, [] {
  for (const auto& [key, region] : regions) ::munmap(region.address, region.bytes);
  regions.clear();
});

struct flock byte_range(short type, off_t start, off_t length) {
  struct flock range{};
  range.l_type = type;
  range.l_whence = SEEK_SET;
  range.l_start = start;
  range.l_len = length;
  return range;
}

}  // namespace

Descriptor create_shared_file(size_t bytes) {
  auto file = Descriptor::adopt([] { return ::memfd_create("stateless_pg", MFD_CLOEXEC); });
  if (!file) throw_errno("memfd_create");
  if (::ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) throw_errno("sizing shared memory");
  return file;
}

Descriptor open_locked(const Descriptor& file, int index) {
  const std::string path = "/proc/self/fd/" + std::to_string(file.get());
  auto reopened = Descriptor::adopt([&] { return ::open(path.c_str(), O_RDWR | O_CLOEXEC); });
  if (!reopened) throw_errno("opening shared memory through /proc/self/fd");
  auto range = byte_range(F_WRLCK, index, 1);
  if (::fcntl(reopened.get(), F_OFD_SETLK, &range) != 0) throw_errno("locking shared memory");
  return reopened;
}

bool is_locked(const Descriptor& file, int index) {
  auto range = byte_range(F_WRLCK, index, 1);
  if (::fcntl(file.get(), F_OFD_GETLK, &range) != 0) throw_errno("testing a peer's lock");
  return range.l_type != F_UNLCK;
}

void unlock(const Descriptor& file) noexcept {
  auto everything = byte_range(F_UNLCK, 0, 0);
  ::fcntl(file.get(), F_OFD_SETLK, &everything);
}

Mapping::Mapping(const Descriptor& file, size_t bytes, const Token& key) : key_(key) {
  auto no_fork = hold_forks();
  Region& region = regions[key];
  if (region.users++ == 0) {
    region.address = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
    region.bytes = bytes;
    if (region.address == MAP_FAILED) {
      regions.erase(key);
      throw_errno("mapping shared memory");
    }
  }
  data_ = static_cast<std::byte*>(region.address);
}

Mapping::~Mapping() {
  if (origin_.inherited()) return;
  auto no_fork = hold_forks();
  Region& region = regions.at(key_);
  if (--region.users != 0) return;
  ::munmap(region.address, region.bytes);
  regions.erase(key_);
}

void Mapping::prefault(size_t offset, size_t bytes) const {
  ::madvise(data_ + offset, bytes, kPopulateWrite);
}

}  // namespace stateless::os
