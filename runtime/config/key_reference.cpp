// The table of settings, as --help and `zerotrain keys` show it.
#include <array>
#include <deque>

#include "runtime/config/key_check.h"
#include "runtime/config/run_config.h"
#include "runtime/config/trainer/table.h"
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
                                    "Until the run is finished, or on other ranks or devices",
                                    "Until the model is exported",
                                    "With `--restart-data` or `--continue-data`",
                                    "Never"};
  std::vector<std::string> names;
  const char* flag = setting.flag().name;
  if (flag != nullptr) names.push_back(formatted("`--{}`", flag));
  if (flag == nullptr || setting.key() != flag_key(flag))
    names.push_back(formatted("`{}`", setting.key()));
  const std::vector<std::string>& types = setting.rules().types;
  return formatted("| {} | {} | {}{} | {} |\n", join(names), setting.what_it_takes(),
                   help_with_default(setting), types.empty() ? "" : ". Applies to " + join(types),
                   kOnResume.at(static_cast<size_t>(setting.rules().resume)));
}

std::string honoured_settings(bool flags) {
  std::string table =
      "| Setting | Values | Meaning | May a resumed run change it? |\n|---|---|---|---|\n";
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
        section.empty() ? "Top level" : formatted("`{}`", section.substr(0, section.size() - 1)),
        join(names));
  }
  return table;
}

// A row for each group of the Trainer's arguments that are used alike.
std::string trainer_arguments() {
  using enum TrainerArgument::Use;
  std::map<std::pair<TrainerArgument::Use, std::string>, std::vector<std::string>> groups;
  for (const auto& [name, argument] : trainer_table())
    groups[{argument.use, argument.detail}].push_back(formatted("`{}`", name));
  std::string table = "| Arguments | In zerotrain |\n|---|---|\n";
  for (const auto& [group, names] : groups) {
    const auto& [use, detail] = group;
    table += formatted("| {} | {} |\n", join(names),
                       use == kNoEffect      ? "No effect"
                       : use == kOnlyDefault ? "Refused, unless it is " + detail
                                             : detail);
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

`zerotrain keys` prints this page from the tables that the config parser uses. [Config](config.md#other-keys) says what
happens to a key that is not listed here. Where the last column is empty, a resumed run may always change the setting.

## Flags

Each flag is also a key in the config's `zerotrain` section: `--max-steps` is `zerotrain.max_steps`.

{}
## DeepSpeed's keys that are honoured

{}
## Without effect

These keys tune parts of DeepSpeed that zerotrain implements differently or does not have. zerotrain accepts them, and
a run lists the ones in its config in one line. A name may stand for a whole section.

{}
## Left out

These ZeRO++ keys only trade precision or memory for less communication. zerotrain does not implement them, so a run
that turns one on continues without it and prints a note.

{}
## Refused

These keys would change the results of training, and zerotrain does not implement them. Turning one on is an error.

{}
## The Trainer's arguments

[Moving from the Trainer and TRL](../start/from-trl.md) explains how these are given.

{})",
                   honoured_settings(/*flags=*/true), honoured_settings(/*flags=*/false),
                   other_keys(Support::kNoEffect), other_keys(Support::kWithout),
                   other_keys(Support::kRefused), trainer_arguments());
}

}  // namespace zerotrain
