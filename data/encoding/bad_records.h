#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace zerotrain {

// The records that cannot be trained on, grouped by their cause so that one message lists them all.
class BadRecords {
 public:
  static constexpr int64_t kMostListed = 1000;

  // `message` is "FILE, line N...: CAUSE".
  void add(const std::string& file, int64_t line, const std::string& message);

  int64_t count() const { return count_; }
  // Returns one line for each file and cause.
  std::string describe() const;

 private:
  struct Group {
    std::string file;
    std::string cause;  // empty for the records that come after too many causes
    std::string first_message;
    std::vector<int> other_lines;
  };

  std::vector<Group> groups_;
  int64_t count_ = 0;
};

}  // namespace zerotrain
