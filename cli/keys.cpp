#include "command.h"

namespace zerotrain::cli {

Command keys_command() {
  return {"keys",
          "List the config keys that are honoured, without effect or refused",
          {},
          [](const Invocation& /*invocation*/) {
            std::string page = key_reference();
            page.pop_back();
            Console().result(page);
            return 0;
          }};
}

}  // namespace zerotrain::cli
