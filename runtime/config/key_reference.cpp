// The table of settings, as --help and `zerotrain keys` show it.
#include <array>
#include <deque>

#include "runtime/config/key_check.h"
#include "runtime/config/run_config.h"
#include "zerotrain/commands.h"

namespace zerotrain {
namespace {

std::string help_with_default(const AnySetting& setting) {
  const Json& fallback = setting.rules().fallback;
  if (!is_decided(fallback) || fallback == false) return setting.flag().help;
  return formatted("{} (default {})", setting.flag().help, as_typed(fallback));
}

const char* type_of_values(Type type) {
  if (type == Type::kSwitch) return "switch";
  if (type == Type::kInteger) return "integer";
  return type == Type::kNumber ? "number" : "text";
}

std::string table_row(const AnySetting& setting) {
  constexpr std::array kOnResume = {"",
                                    "Until the run is finished",
                                    "Until it is finished, or on other ranks",
                                    "Until it is exported",
                                    "With `--restart-data` or `--continue-data`",
                                    "Never"};
  std::vector<std::string> names;
  const char* flag = setting.flag().name;
  if (flag != nullptr) names.push_back(formatted("`--{}`", flag));
  if (flag == nullptr || setting.key() != flag_key(flag))
    names.push_back(formatted("`{}`", setting.key()));
  const std::vector<std::string>& types = setting.rules().types;
  return formatted("| {} | {} | {}{} | {} |\n", join(names), setting.what_it_takes(),
                   help_with_default(setting), types.empty() ? "" : ". For " + join(types),
                   kOnResume.at(static_cast<size_t>(setting.rules().resume)));
}

std::string honoured_settings(bool flags) {
  std::string table =
      "| Setting | It takes | Meaning | A resume may change it |\n|---|---|---|---|\n";
  for (const AnySetting* setting : declared_settings().all()) {
    if (setting->type() != Type::kSection && (setting->flag().name != nullptr) == flags)
      table += table_row(*setting);
  }
  return table;
}

std::string other_keys(Support support) {
  std::map<std::string, std::vector<std::string>> by_section;
  for (const auto& [key, given] : known_keys()) {
    const size_t name = key.rfind('.') + 1;
    if (given == support)
      by_section[key.substr(0, name)].push_back(formatted("`{}`", key.substr(name)));
  }
  std::string table = "| Section | Keys |\n|---|---|\n";
  for (const auto& [section, names] : by_section) {
    table += formatted(
        "| {} | {} |\n",
        section.empty() ? "The top" : formatted("`{}`", section.substr(0, section.size() - 1)),
        join(names));
  }
  return table;
}

}  // namespace

std::span<const Flag> all_flags() {
  static std::deque<std::string> helps;
  static const std::vector<Flag> kFlags = [] {
    std::vector<Flag> flags;
    for (const AnySetting* setting : declared_settings().all()) {
      if (setting->flag().name == nullptr) continue;
      Flag& flag = flags.emplace_back(setting->flag());
      flag.help = helps.emplace_back(help_with_default(*setting)).c_str();
      flag.type = type_of_values(setting->type());
    }
    return flags;
  }();
  return kFlags;
}

std::string key_reference() {
  return formatted(R"(# Config keys

`zerotrain keys` prints this page from the tables that the parser uses. [Config](config.md#other-keys) says what becomes of
any other key. Where the last column is empty, a resume may change the setting.

## Flags

Each is also a key of the `zerotrain` section, as in `zerotrain.max_steps`.

{}
## DeepSpeed's keys that are honoured

{}
## Without effect

They tune what this design does another way, or not at all. A run lists them in one line. A name may stand for a
whole section.

{}
## Left out

They only trade precision or memory for traffic. The run goes on without them, and says so.

{}
## Refused

They would change results. One that is switched on is an error.

{})",
                   honoured_settings(/*flags=*/true), honoured_settings(/*flags=*/false),
                   other_keys(Support::kNoEffect), other_keys(Support::kWithout),
                   other_keys(Support::kRefused));
}

}  // namespace zerotrain
