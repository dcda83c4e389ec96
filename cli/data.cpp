#include <unistd.h>

#include <bit>
#include <cstdint>
#include <map>

#include "command.h"
#include "table.h"

namespace zerotrain::cli {
namespace {

// Data must not steer the terminal.
std::string printable(std::string_view text) {
  std::string shown;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    const bool second_of_control = i > 0 && text[i - 1] == '\xC2' && byte < 0xA0;
    if (second_of_control) shown.pop_back();
    const bool control =
        second_of_control || byte == 0x7F || (byte < 0x20 && byte != '\n' && byte != '\t');
    shown += control ? formatted("\\x{:02x}", byte) : std::string(1, text[i]);
  }
  return shown;
}

std::string marked(const Json& example, bool colour) {
  std::string text;
  for (const Json& stretch : example["stretches"]) {
    const std::string plain = printable(stretch["text"].get<std::string>());
    text += stretch["trained"] == true
                ? formatted("{}⟦{}⟧{}", colour ? "\x1b[32m" : "", plain, colour ? "\x1b[0m" : "")
                : plain;
  }
  return text;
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
    rows.push_back(
        {formatted("up to {}", limit), std::to_string(count),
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

int run(const Invocation& invocation) {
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
    console.result(formatted(
        "--- sample {}, {}; ⟦these⟧ are trained\n{}\n", ++number,
        counted(std::ssize(example["input_ids"]), "token"),
        marked(example, ::isatty(STDOUT_FILENO) != 0 && std::getenv("NO_COLOR") == nullptr)));
  }
  console.result(formatted(
      "{} in {} with {}, {} of them trained. The longest has {}.\n{}\n\n{}",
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
                            run},
                           command::kData);
}

}  // namespace zerotrain::cli
