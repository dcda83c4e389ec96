#include "runtime/output/run_options.h"

#include "checkpoint/export/serving.h"
#include "checkpoint/formats/deepspeed_files.h"
#include "checkpoint/saving/checkpoint_folder.h"
#include "runtime/launch/launcher.h"
#include "runtime/output/output_folder.h"

namespace zerotrain {

RunOptions::RunOptions(const RunConfig& config)
    : output(*config.output),
      resume(config.resume.if_given()),
      overwrite(*config.overwrite),
      exports(!*config.no_export),
      changed_data(*config.restart_data    ? ChangedData::kRestart
                   : *config.continue_data ? ChangedData::kContinue
                                           : ChangedData::kRefuse) {
  if (!resume || !exists(output)) refuse_gguf(output);  // an existing run keeps its name
  if (*config.restart_data && *config.continue_data)
    throw InputError("--restart-data and --continue-data exclude each other; give one");
  if (resume && *resume != "auto" && !list_foreign_checkpoints(*resume).empty() &&
      list_checkpoints(OutputFolder::checkpoints_in(*resume)).empty()) {
    foreign = *resume;
    resume = overwrite ? std::nullopt : std::optional<std::string>("auto");
  }
  if (restarts_in_own_output()) {
    if (!list_checkpoints(checkpoints()).empty()) resume = "auto";
    overwrite = true;
  }
}

Path RunOptions::checkpoints() const { return OutputFolder::checkpoints_in(output); }

bool RunOptions::resumes_in_place() const {
  if (!resume || *resume == "auto") return resume.has_value();
  std::error_code ignored;
  return equivalent(canonical(find_checkpoint(*resume)).parent_path(), checkpoints(), ignored);
}

}  // namespace zerotrain
