// Memory on which an access out of bounds is noticed.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace host {

// Every byte starts as 0xff: NaN in each float format, and -1 as an index. The data ends at an unmapped
// region, but for the slack that alignment needs. Slack on either side is checked for writes.
class GuardedMemory {
 public:
  explicit GuardedMemory(size_t bytes, size_t alignment = 16)
      : bytes_(bytes), open_bytes_((bytes + kPage - 1) / kPage * kPage) {
    void* mapping = mmap(nullptr, open_bytes_ + 2 * kGuard, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) throw std::runtime_error("cannot map a guarded buffer");
    open_ = static_cast<char*>(mapping) + kGuard;
    mprotect(open_, open_bytes_, PROT_READ | PROT_WRITE);
    data_ = open_ + (open_bytes_ - bytes) / alignment * alignment;
    std::memset(open_, kPoison, open_bytes_);
  }
  GuardedMemory(const GuardedMemory&) = delete;
  ~GuardedMemory() { munmap(open_ - kGuard, open_bytes_ + 2 * kGuard); }

  char* data() const { return data_; }
  void Poison() { std::memset(data_, kPoison, bytes_); }
  void ForbidWrites() { mprotect(open_, open_bytes_, PROT_READ); }

  void CheckSlack() const {
    auto intact = [](char* first, char* last) { return std::all_of(first, last, [](char c) { return c == kPoison; }); };
    if (!intact(open_, data_) || !intact(data_ + bytes_, open_ + open_bytes_)) {
      throw std::runtime_error("store out of bounds");
    }
  }

 private:
  static constexpr char kPoison = char(0xff);
  static constexpr size_t kPage = 1 << 16, kGuard = 1 << 26;
  size_t bytes_, open_bytes_;
  char *open_, *data_;
};

}  // namespace host
