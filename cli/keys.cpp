#include "command.h"

namespace zerotrain::cli {
namespace {

Json options_by_command() {
  Json all;
  for (const Command& command : all_commands()) {
    for (const Option& option : command.options) {
      all[command.name].push_back({{"name", option.name},
                                   {"value", option.value},
                                   {"type", option.type},
                                   {"help", option.help}});
    }
  }
  return all;
}

}  // namespace

Command keys_command() {
  return {"keys",
          "List every config key, and whether zerotrain supports, ignores or refuses it",
          {{"--json", "", "List each command's flags instead, as JSON"}},
          [](const Invocation& invocation) {
            const std::string page = key_reference();
            Console().result(invocation.has("json") ? options_by_command().dump(2)
                                                    : page.substr(0, page.size() - 1));
            return 0;
          }};
}

}  // namespace zerotrain::cli
