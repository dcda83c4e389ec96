#include "command.h"

namespace zerotrain::cli {
namespace {

int run_inspect(const Invocation& invocation) {
  Console console;
  const Json facts = Json::parse(inspect(invocation.text("checkpoint"), invocation.has("verify")));
  if (invocation.has("json")) {
    console.result(facts.dump(2));
    return 0;
  }
  const auto number = [&](const char* key) { return facts[key].get<int64_t>(); };
  console.result(facts["path"]);
  console.result(formatted("  step     {} ({} applied)", number("step"),
                           counted(number("updates"), "update")));
  console.result(formatted("  data     epoch {}, sample {} of {}, seed {}", number("epoch"),
                           number("sample"), number("samples"), number("seed")));
  console.result(formatted("  model    {} in {}", counted(number("parameters"), "parameter"),
                           counted(number("tensors"), "tensor")));
  if (number("frozen_parameters") > 0) {
    console.result(formatted("  frozen   {}, which are in {}",
                             counted(number("frozen_parameters"), "parameter"),
                             facts["base_model"].get<std::string>()));
  }
  console.result(formatted("  files    {} ({}), written by {} in format version {}",
                           number("files"), human_bytes(number("bytes")),
                           counted(number("ranks"), "rank"), number("version")));
  console.result(facts["verified"] == true
                     ? "  checked  every byte"
                     : "  checked  sizes and headers; --verify checks every byte");
  return 0;
}

}  // namespace

Command inspect_command() {
  return {"inspect",
          "Describe a checkpoint and check it for damage",
          {{"checkpoint", "DIR",
            "A checkpoint, or a run's folder, which stands for its newest checkpoint"},
           {"--verify", "", "Check every byte against the checksums"},
           {"--json", "", "Print the description as JSON"}},
          run_inspect};
}

}  // namespace zerotrain::cli
