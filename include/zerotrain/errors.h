// The errors that the library throws. A message names the cause and, where there is one, the
// remedy. LibTorch's own c10::Error passes through.
#pragma once

#include <stdexcept>

#include "zerotrain/text.h"

namespace zerotrain {

class Error : public std::runtime_error {
 public:
  template <class... Args>
  explicit Error(fmt::format_string<const Args&...> pattern, const Args&... arguments)
      : std::runtime_error(formatted(pattern, arguments...)) {}
};

// The config, model, data or flags are wrong.
class InputError : public Error {
 public:
  using Error::Error;
};

// The job does not fit in memory, or on the disk.
class CapacityError : public Error {
 public:
  using Error::Error;
};

// A write failed for want of space, or of quota.
class DiskFull : public Error {
 public:
  using Error::Error;
};

// This rank cannot go on because of another one, which may know the real cause.
class PeerError : public Error {
 public:
  using Error::Error;
};

// The user asked the job to stop, and it did.
class Interrupted : public Error {
 public:
  using Error::Error;
};

// The gradients or the weights are not finite, and more training would not help.
class DivergenceError : public Error {
 public:
  using Error::Error;
};

}  // namespace zerotrain
