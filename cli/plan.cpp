#include "command.h"
#include "table.h"

namespace zerotrain::cli {
namespace {

constexpr int kWillNotFit = 3;

// The label of the row for a memory category's JSON key.
std::string row_label(const std::string& key, bool gpu) {
  if (key == "slots") return "all-gather buffers";
  if (key == "cache") return "KV cache";
  if (key == "staging") return "staging buffers";
  return key == "overhead" && gpu ? "CUDA overhead" : key;
}

std::string table_of(const Json& result) {
  std::vector<std::vector<std::string>> rows = {{"memory per rank",
                                                 result["gpu"] == true ? "GPU" : "CPU rank",
                                                 "offloaded to RAM", "to disk"}};
  std::array<int64_t, 3> totals{};
  const auto cell = [](int64_t bytes) { return bytes > 0 ? human_bytes(bytes) : "-"; };
  for (const std::string name : {"weights", "gradients", "optimizer", "slots", "staging",
                                 "activations", "cache", "overhead"}) {
    if (name == "cache" && result.contains("step")) continue;
    auto& row = rows.emplace_back(1, row_label(name, result["gpu"] == true));
    for (const char* memory : {"device", "host", "disk"}) {
      const int64_t bytes = result["rank"][memory].value(name, int64_t{0});
      totals[row.size() - 1] += bytes;
      row.push_back(cell(bytes));
    }
  }
  rows.push_back({"total", cell(totals[0]), cell(totals[1]), cell(totals[2])});
  return format_table(rows);
}

std::string describe_step(const Json& step) {
  std::vector<std::string> parts;
  for (const auto& [field, where] : {std::pair("within_hosts_bytes", "within hosts"),
                                     {"between_hosts_bytes", "between hosts"},
                                     {"pcie_bytes", "between each device and its host"}}) {
    if (step[field] > 0) parts.push_back(formatted("{} {}", human_bytes(step[field]), where));
  }
  return formatted("A step takes {} {}, and sends {}.", step["passes"].get<int64_t>(),
                   step["passes"] == 1 ? "pass" : "passes",
                   parts.empty() ? "nothing" : join(parts));
}

std::string step_seconds(double seconds) {
  return seconds < 100 ? formatted("{:.3g} s", seconds) : formatted("{:.0f} s", seconds);
}

std::string describe_time(const Json& result) {
  const Json& seconds = result["step"]["seconds"];
  if (seconds.is_null()) return "Give --gpu to have its time estimated.\n";
  const double tokens = result["step"]["tokens"];
  return formatted("It is estimated to take {}, at {:.0f} tokens a second{}.\n",
                   step_seconds(seconds), tokens / seconds.get<double>(),
                   result["hours"].is_null()
                       ? ""
                       : formatted(", and the run {:.2f} hours", result["hours"].get<double>()));
}

std::string describe_faster(const Json& result) {
  std::string text;
  for (const Json& faster : result["suggestions"]) {
    const Json& seconds = faster["step_seconds"];
    text += formatted("\nThis is estimated to be faster{}:\n  {}\n      {}",
                      seconds.is_null() ? "" : formatted(", at {} a step", step_seconds(seconds)),
                      faster["summary"].get<std::string>(), faster["flags"].get<std::string>());
  }
  return text;
}

int run_plan(const Invocation& invocation) {
  Console console;
  const Json result = Json::parse(plan(invocation.settings(), console));
  if (invocation.has("json")) {
    console.result(result.dump(2));
  } else {
    console.result(formatted(
        "{}\n\n{}\n\nEach host uses {} of RAM, {} of it pinned.{}\n",
        result["run"].get<std::string>(), table_of(result), human_bytes(result["host_bytes"]),
        result["pinned_bytes"] > 0 ? human_bytes(result["pinned_bytes"]) : "none",
        result["host_limit_bytes"].is_null() ? " Give --host-memory to have that checked." : ""));
    if (result.contains("step"))
      console.result(describe_step(result["step"]) + " " + describe_time(result));
    if (const Json disk = result.value("output", Json()); !disk.is_null()) {
      console.result(
          formatted("On disk the run needs {}: the export takes {}, and a checkpoint {}.\n",
                    human_bytes(disk["total_bytes"]), human_bytes(disk["export_bytes"]),
                    human_bytes(disk["checkpoint_bytes"])));
    }
    console.result("Verdict: " + (result["fits"] == true
                                      ? "it fits." + describe_faster(result)
                                      : result["explanation"].get<std::string>()));
  }
  return result["fits"] == true ? 0 : kWillNotFit;
}

}  // namespace

Command plan_command() {
  return with_config_flags(
      {"plan",
       "Estimate a training run's memory and time, and find its fastest layout, "
       "from the model's config.json alone",
       {{"--json", "", "Print the plan as JSON"}},
       run_plan},
      command::kTrain | command::kPlan);
}

}  // namespace zerotrain::cli
