#pragma once

#include <cstdint>
#include <string>

namespace zerotrain {

// Where the library's remarks go; it never prints by itself. This base class drops them.
class Log {
 public:
  virtual ~Log() = default;

  virtual void note(const std::string& /*message*/) {}
  virtual void warning(const std::string& /*message*/) {}
  // Of a long task, such as "downloading model.safetensors".
  virtual void progress(const std::string& /*task*/, int64_t /*bytes*/, int64_t /*total_bytes*/) {}
};

}  // namespace zerotrain
