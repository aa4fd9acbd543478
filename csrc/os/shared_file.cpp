#include "os/shared_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <string>

namespace stateless::os {
namespace {

constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack

// Guarded by hold_forks(). Never freed, for the sake of threads that outlive main().
auto& mappings = *new std::map<Token, std::weak_ptr<Mapping>>;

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

std::shared_ptr<Mapping> Mapping::of(const Descriptor& file, size_t bytes, const Token& key) {
  auto no_fork = hold_forks();
  for (auto it = mappings.begin(); it != mappings.end();) {
    it = it->second.expired() ? mappings.erase(it) : std::next(it);
  }
  std::shared_ptr<Mapping> mapping = mappings[key].lock();
  if (!mapping || mapping->origin_.inherited()) {
    mapping.reset(new Mapping(file, bytes));
    mappings[key] = mapping;
  }
  return mapping;
}

Mapping::Mapping(const Descriptor& file, size_t bytes) : bytes_(bytes) {
  void* address = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (address == MAP_FAILED) throw_errno("mapping shared memory");
  data_ = static_cast<std::byte*>(address);
  ::madvise(address, bytes, MADV_DONTFORK);
}

Mapping::~Mapping() {
  // In a child these addresses may belong to something else by now.
  if (!origin_.inherited()) ::munmap(data_, bytes_);
}

void Mapping::prefault(size_t offset, size_t bytes) const {
  ::madvise(data_ + offset, bytes, kPopulateWrite);
}

}  // namespace stateless::os
