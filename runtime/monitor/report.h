// report.html: a run's curves, in one file with no script and no link.
#pragma once

#include "core/json.h"
#include "runtime/monitor/profiler.h"

namespace zerotrain {

struct RunFacts {
  std::string title;
  std::vector<std::pair<std::string, std::string>> rows;
  Json config;
  std::optional<Breakdown> breakdown;
  std::vector<Json> completions;  // the last step's lines of completions.jsonl
};

// Returns the page's HTML. The curves come from the file `metrics`, which may be of any length.
std::string render_report(const RunFacts& facts, const Path& metrics);

}  // namespace zerotrain
