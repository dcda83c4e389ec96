#include "runtime/run/run_files.h"

#include "checkpoint/checkpoint_folder.h"
#include "checkpoint/model_folder.h"
#include "runtime/monitor/profiler.h"

namespace zerotrain {
namespace {

std::vector<Path> earlier_exports(const RunOptions& run, const ExportPlaces& places) {
  std::vector<Path> folders;
  if (run.overwrite && !run.exports) folders.push_back(places.own);
  std::error_code missing;
  if (!equivalent(places.own, places.other, missing)) folders.push_back(places.other);
  return folders;
}

void check_trace(const Path& trace, const OutputFolder& output, const Inputs& inputs) {
  inputs.refuse_to_replace(trace, "name another --trace");
  if (output.is_own_place(trace))
    throw InputError("--trace {} is in a place of the run's own; name another file",
                     trace.string());
  if (is_regular_file(trace) && !is_trace(trace))
    throw InputError("--trace {} would replace a file that no run wrote; name another",
                     trace.string());
}

}  // namespace

ExportPlaces::ExportPlaces(const Path& output, bool adapter)
    : own(OutputFolder::model_in(output)), other(OutputFolder::adapter_in(output)) {
  if (adapter) std::swap(own, other);
}

void check_export(const RunOptions& run, const ExportPlaces& places,
                  const ModelDescription& exported, const Inputs& inputs) {
  if (run.exports) ModelFolder(places.own).check_replacement(exported, inputs);
  for (const Path& folder : earlier_exports(run, places)) ModelFolder(folder).check_removal(inputs);
}

void check_other_outputs(const RunOptions& run, const OutputFolder& output, int64_t last_own_step,
                         const std::optional<Path>& trace, const Inputs& inputs) {
  constexpr std::string_view kRemedy = "choose another --output";
  inputs.refuse_to_replace(OutputFolder::metrics_in(run.output), kRemedy);
  if (exists(symlink_status(run.checkpoints())) && !is_directory(run.checkpoints()))
    throw InputError("{} is no folder; move it, or {}", run.checkpoints().string(), kRemedy);
  for (const auto& [step, folder] : list_checkpoints(run.checkpoints())) {
    if (step > last_own_step) inputs.refuse_to_replace(folder, kRemedy);
  }
  if (trace) check_trace(*trace, output, inputs);
}

void remove_earlier_exports(const RunOptions& run, const ExportPlaces& places) {
  for (const Path& folder : earlier_exports(run, places)) ModelFolder(folder).remove_model();
}

}  // namespace zerotrain
