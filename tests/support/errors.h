#pragma once

#include <gmock/gmock.h>

#include "core/error.h"
#include "zerotrain/observer.h"

namespace zerotrain::test {

// Matches a callable that throws an InputError with all these words.
template <class... Words>
auto is_refused_with(const Words&... words) {
  return testing::ThrowsMessage<InputError>(testing::AllOf(testing::HasSubstr(words)...));
}

struct RecordingLog final : Log {
  void note(const std::string& message) override { notes.push_back(message); }
  void warning(const std::string& message) override { warnings.push_back(message); }

  std::vector<std::string> notes;
  std::vector<std::string> warnings;
};

}  // namespace zerotrain::test
