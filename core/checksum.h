#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace zerotrain {

// 64-bit XXH3 over bytes that arrive in chunks. It detects damage, not tampering.
class Checksum {
 public:
  Checksum();
  ~Checksum();

  Checksum& add(const void* data, size_t bytes);
  Checksum& add(std::string_view text) { return add(text.data(), text.size()); }

  // The checksum as 16 hexadecimal digits.
  std::string hex() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace zerotrain
