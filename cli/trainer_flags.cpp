#include "trainer_flags.h"

namespace zerotrain::cli {
namespace {

// A flag with the words that follow it. The words before the first flag have no name.
struct TypedFlag {
  std::string name;  // without the leading dashes
  std::vector<std::string> values;
  std::vector<std::string> words;  // as they were typed
};

std::vector<TypedFlag> typed_flags(const std::vector<std::string>& words) {
  std::vector<TypedFlag> flags(1);
  for (const std::string& word : words) {
    if (word.starts_with("--") && word.size() > 2) {
      const size_t equals = word.find('=');
      flags.push_back({word.substr(2, equals - 2)});
      std::ranges::replace(flags.back().name, '_', '-');
      if (equals != std::string::npos) flags.back().values.push_back(word.substr(equals + 1));
    } else {
      flags.back().values.push_back(word);
    }
    flags.back().words.push_back(word);
  }
  return flags;
}

// A config that cannot be read is reported when the command runs, and so to a hostfile's launcher.
bool may_be_for_the_trainer(const Settings& settings) {
  try {
    return has_trainer_arguments(settings);
  } catch (const InputError&) {
    return true;
  }
}

}  // namespace

std::map<std::string, std::vector<std::string>> take_trainer_flags(std::vector<std::string>& words,
                                                                   const Command& command) {
  const std::vector<TypedFlag> flags = typed_flags(words);
  Settings settings;
  for (const auto& [name, values, typed] : flags) {
    if (name == "help") return {};
    if (name == "config" && !values.empty()) settings.config_file = values[0];
    if (name != "deepspeed") settings.flags[name] = values;  // alone, that is --config's alias
  }
  if (!may_be_for_the_trainer(settings)) return {};

  std::map<std::string, std::vector<std::string>> taken;
  words.clear();
  for (const auto& [name, values, typed] : flags) {
    const bool is_option =
        name.empty() || std::ranges::count(command.options, "--" + name, &Option::name) > 0;
    if (is_option && !is_trainer_argument(name)) {
      words.insert(words.end(), typed.begin(), typed.end());
    } else {
      taken[name] = values;
    }
  }
  return taken;
}

}  // namespace zerotrain::cli
