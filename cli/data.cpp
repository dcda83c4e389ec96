#include <bit>
#include <cstdint>
#include <map>

#include "command.h"
#include "table.h"

namespace zerotrain::cli {
namespace {

std::vector<Console::TextSpan> marked(const Json& example) {
  std::vector<Console::TextSpan> spans;
  for (const Json& span : example["stretches"]) {
    const std::string text = span["text"];
    const bool trained = span["trained"];
    spans.push_back({trained ? formatted("⟦{}⟧", text) : text, trained});
  }
  spans.push_back({"\n"});
  return spans;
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

std::string describe_truncation(const Json& preview) {
  const Json& left_out = preview["left_out"];
  if (left_out["tokens"] == 0) return "Nothing is truncated.";
  const bool truncated = left_out["cut_samples"] > 0;
  return formatted("{} for being longer than {} tokens: {}, which loses {}, {} of them trained.",
                   truncated ? "Truncated" : "Left out", preview["max_length"].dump(),
                   counted(left_out[truncated ? "cut_samples" : "dropped_samples"], "sample"),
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
  console.result(formatted(
      "{} in {} with {}, {} of them trained. The longest has {}.\n{}\n\n{}",
      counted(preview["records"], "record"), counted(preview["samples"], "sample"),
      counted(preview["tokens"], "token"), preview["target_tokens"].dump(),
      preview["lengths"].back()[0].dump(), describe_truncation(preview), length_table(preview)));
  return 0;
}

}  // namespace

Command data_command() {
  return with_config_flags(
      {"data",
       "Preview a dataset as training would see it: samples, trained tokens and lengths",
       {{"files", "FILE...", "The dataset, in any form that train's --data takes"},
        {"--samples", "N", "The number of samples to show (default 3)"},
        {"--json", "", "Print the preview as JSON"}},
       run_data},
      command::kData);
}

}  // namespace zerotrain::cli
