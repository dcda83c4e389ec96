#pragma once

#include <vector>

#include "core/file.h"

namespace zerotrain {

// A file of scalars that TensorBoard opens: Event protocol buffers, in TFRecord's framing.
class EventFile {
 public:
  // Creates a file in `folder`. TensorBoard discards what earlier files have from `first_step` on.
  EventFile(const Path& folder, int64_t first_step);

  // Removes only zerotrain's event files. Other writers put whole seconds in their files' names.
  static void remove_all_in(const Path& folder);

  void add(int64_t step, const std::vector<std::pair<std::string, double>>& scalars) const;

 private:
  void write_event(int64_t step, const std::string& fields) const;

  File file_;
};

}  // namespace zerotrain
