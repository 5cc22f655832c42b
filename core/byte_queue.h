// A contiguous first-in, first-out buffer of bytes.
#pragma once

#include <string>
#include <string_view>

namespace sandpool {

class ByteQueue {
 public:
  /// Valid until the next call that is not const.
  std::string_view view() const { return std::string_view(bytes_).substr(head_); }
  size_t size() const { return bytes_.size() - head_; }
  bool empty() const { return size() == 0; }

  void append(std::string_view data) {
    // Moving the rest only once as much has been consumed keeps the cost per byte constant.
    if (head_ > 0 && head_ >= size()) {
      bytes_.erase(0, head_);
      head_ = 0;
    }
    bytes_ += data;
  }

  void consume(size_t count) {
    head_ += count;
    if (!empty()) return;
    head_ = 0;
    bytes_.clear();
    if (bytes_.capacity() > kKeptCapacity) bytes_.shrink_to_fit();
  }

  void clear() { consume(size()); }

 private:
  static constexpr size_t kKeptCapacity = size_t{1} << 20;
  std::string bytes_;
  size_t head_ = 0;
};

}  // namespace sandpool
