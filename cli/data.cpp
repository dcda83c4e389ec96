#include <bit>
#include <cstdint>
#include <map>

#include "command.h"
#include "table.h"

namespace zerotrain::cli {
namespace {

std::vector<Console::Stretch> marked(const Json& example) {
  std::vector<Console::Stretch> stretches;
  for (const Json& stretch : example["stretches"]) {
    const std::string text = stretch["text"];
    const bool trained = stretch["trained"];
    stretches.push_back({trained ? formatted("⟦{}⟧", text) : text, trained});
  }
  stretches.push_back({"\n"});
  return stretches;
}

std::string length_table(const Json& preview) {
  constexpr int64_t kLongestBar = 40;
  std::map<uint64_t, int64_t> by_limit;
  for (const Json& pair : preview["lengths"])
    by_limit[std::bit_ceil(pair[0].get<uint64_t>())] += pair[1].get<int64_t>();
  int64_t all = 0;
  for (const auto& [limit, count] : by_limit) all += count;
  std::vector<std::vector<std::string>> rows = {{"tokens", "records", ""}};
  for (const auto& [limit, count] : by_limit) {
    rows.push_back({formatted("up to {}", limit), std::to_string(count),
                    formatted("{:<{}}", std::string((count * kLongestBar + all - 1) / all, '#'),
                              kLongestBar)});
  }
  return format_table(rows);
}

std::string what_is_cut(const Json& preview) {
  const Json& left_out = preview["left_out"];
  if (left_out["tokens"] == 0) return "Nothing is cut.";
  const bool cut = left_out["cut_samples"] > 0;
  return formatted("{} of more than {} tokens: {}, which loses {}, {} of them trained.",
                   cut ? "Cut for a length" : "Left out for a length", preview["max_length"].dump(),
                   counted(left_out[cut ? "cut_samples" : "dropped_samples"], "sample"),
                   counted(left_out["tokens"], "token"), left_out["target_tokens"].dump());
}

int run_data(const Invocation& invocation) {
  Console console;
  Settings settings = invocation.settings();
  settings.flags["data"] = invocation.options.at("files");
  const Json preview =
      Json::parse(preview_data(settings, invocation.number("samples", 0, 3), console));
  if (invocation.has("json")) {
    console.result(preview.dump(2));
    return 0;
  }
  int number = 0;
  for (const Json& example : preview["examples"]) {
    console.result(formatted("--- sample {}, {}; ⟦these⟧ are trained", ++number,
                             counted(std::ssize(example["input_ids"]), "token")));
    console.result(marked(example));
  }
  console.result(
      formatted("{} in {} with {}, {} of them trained. The longest has {}.\n{}\n\n{}",
                counted(preview["records"], "record"), counted(preview["samples"], "sample"),
                counted(preview["tokens"], "token"), preview["target_tokens"].dump(),
                preview["lengths"].back()[0].dump(), what_is_cut(preview), length_table(preview)));
  return 0;
}

}  // namespace

Command data_command() {
  return with_config_flags({"data",
                            "Show what training would see of some data",
                            {{"files", "FILE...", "As for train's --data"},
                             {"--samples", "N", "How many to show (default 3)"},
                             {"--json", "", "Print it all as JSON"}},
                            run_data},
                           command::kData);
}

}  // namespace zerotrain::cli
