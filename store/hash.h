// XXH3's 128 bits. They guard against accidents. A forged collision could only confuse pages of the forger's own.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

struct XXH3_state_s;

namespace sandpool::store {

struct Hash {
  uint64_t low = 0;
  uint64_t high = 0;

  bool operator==(const Hash&) const = default;
  /// Little-endian, the low half first.
  std::string_view bytes() const { return {reinterpret_cast<const char*>(this), sizeof *this}; }
};

Hash hash_of(std::string_view bytes);

class Hasher {
 public:
  Hasher();
  void add(std::string_view bytes);
  Hash result() const;

 private:
  std::shared_ptr<XXH3_state_s> state_;
};

}  // namespace sandpool::store
