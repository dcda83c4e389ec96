#include "command.h"

namespace zerotrain::cli {
namespace {

int run_doctor(const Invocation& invocation) {
  Console console;
  const Json rows = Json::parse(doctor());
  std::vector<std::string> lines;
  bool failed = false;
  for (const Json& row : rows) {
    const auto text = [&](const char* key) { return row[key].get<std::string>(); };
    lines.push_back(formatted("{:<9}{:<15}{}", text("status"), text("check"), text("found")));
    if (!text("remedy").empty()) lines.push_back(formatted("{:<24}{}", "", text("remedy")));
    failed |= text("status") == "failed";
  }
  console.result(invocation.has("json") ? rows.dump(2) : join(lines, "\n"));
  return failed ? 1 : 0;
}

}  // namespace

Command doctor_command() {
  return {"doctor",
          "Check this machine's setup, and say how to fix each problem",
          {{"--json", "", "Print the checks as JSON"}},
          run_doctor};
}

}  // namespace zerotrain::cli
