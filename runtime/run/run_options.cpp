#include "runtime/run/run_options.h"

#include "checkpoint/checkpoint_folder.h"
#include "runtime/config/flags.h"
#include "runtime/launch/launcher.h"
#include "runtime/run/output_folder.h"

namespace zerotrain {

RunOptions::RunOptions(Config& config) {
  for (const char* flag : {"model", "data", "output"}) require_flag(config, flag);
  const auto count = [&](const char* flag) {
    return config.optional_integer(flag_key(flag), Bounds::at_least(1));
  };
  const auto is_set = [&](const char* flag) { return config.boolean(flag_key(flag), false); };
  output = config.text(flag_key("output"), std::nullopt);
  resume = config.optional_text(flag_key("resume"));
  overwrite = is_set("overwrite");
  if (is_set("restart-data") && is_set("continue-data"))
    throw InputError("--restart-data and --continue-data exclude each other; give one");
  changed_data = is_set("restart-data")    ? ChangedData::kRestart
                 : is_set("continue-data") ? ChangedData::kContinue
                                           : ChangedData::kRefuse;
  from_scratch = is_set("from-scratch");
  shuffle = !is_set("no-shuffle");
  exports = !is_set("no-export");
  save_steps = count("save-steps");
  keep_last = count("keep-last");
  eval_steps = count("eval-steps");
  has_eval_data = config.is_decided(flag_key("eval-data"));
  if (eval_steps && !has_eval_data) config.reject(flag_key("eval-steps"), "it needs --eval-data");
  if (restarts_in_own_output()) {
    if (!list_checkpoints(checkpoints()).empty()) resume = "auto";
    overwrite = true;
  }
  // Permissions are for this launch, and must not come along when the resolved config is reused.
  for (const char* flag : {"overwrite", "resume", "restart-data", "continue-data"})
    config.erase(flag_key(flag));
}

Path RunOptions::checkpoints() const { return OutputFolder::checkpoints_in(output); }

bool RunOptions::resumes_in_place() const {
  if (!resume || *resume == "auto") return resume.has_value();
  std::error_code ignored;
  return equivalent(canonical(find_checkpoint(*resume)).parent_path(), checkpoints(), ignored);
}

}  // namespace zerotrain
