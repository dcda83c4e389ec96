#include "runtime/output_folder.h"

#include "checkpoint/checkpoint_folder.h"
#include "runtime/report.h"

namespace zerotrain {
namespace {

constexpr const char* kMetrics = "metrics.jsonl";
constexpr const char* kConfig = "config.json";
constexpr const char* kReport = "report.html";

void replace_file(const Path& path, std::string_view contents) {
  const Path partial = Path(path) += ".partial";
  write_file(partial, contents);
  publish(partial, path);
}

File create_and_lock(const Path& root) {
  std::error_code error;
  create_directories(root, error);
  if (error)
    throw InputError("cannot create the output folder {}: {}", root.string(), error.message());
  File folder = File::open_folder(root);
  if (!folder.try_lock())
    throw InputError("another job is writing to {}; choose another --output", root.string());
  return folder;
}

// A line that was cut off by a crash ends the part that is kept, too.
int64_t bytes_up_to_step(std::string_view metrics, int64_t last_step) {
  size_t kept = 0;
  for (size_t end = metrics.find('\n'); end != std::string_view::npos;
       end = metrics.find('\n', kept)) {
    const Json line =
        Json::parse(metrics.substr(kept, end - kept), nullptr, /*allow_exceptions=*/false);
    if (!line.contains("step") || !(line["step"] <= last_step)) break;
    kept = end + 1;
  }
  return static_cast<int64_t>(kept);
}

}  // namespace

void OutputFolder::check(const Path& root, const Permission& permission) {
  if (!exists(root)) return;
  if (!is_directory(root)) throw InputError("--output {} is a file; name a folder", root.string());
  // A run makes its metrics file first, so a config.json without one is somebody else's.
  if (exists(root / kConfig) && !exists(root / kMetrics)) {
    throw InputError(
        "{} holds a config.json that no run wrote, and a run would replace it; choose another "
        "--output",
        root.string());
  }
  if (permission.overwrite) return;

  const bool has_checkpoints = !list_checkpoints(checkpoints_in(root)).empty();
  const bool has_model = exists(model_in(root)) || exists(adapter_in(root));
  const bool has_steps = exists(root / kMetrics) && file_size(root / kMetrics) > 0;
  if (permission.resume ? has_model && !has_checkpoints
                        : has_checkpoints || has_model || has_steps) {
    throw InputError(
        "{} holds an earlier run. Choose another --output{}, or replace it with --overwrite",
        root.string(), has_checkpoints ? ", continue it with --resume auto" : "");
  }
}

OutputFolder::OutputFolder(Path root) : root_(std::move(root)), lock_(create_and_lock(root_)) {}

void OutputFolder::begin(const Json& config, int64_t last_step) {
  metrics_ = File::open_for_writing(root_ / kMetrics);
  metrics_->resize(bytes_up_to_step(metrics_->read_rest(), last_step));
  replace_file(root_ / kConfig, indented(config) + "\n");
  remove(root_ / kReport);
}

void OutputFolder::write_report(const RunFacts& facts) const {
  replace_file(root_ / kReport, render_report(facts, root_ / kMetrics));
}

void OutputFolder::add_metrics(const Json& line) const {
  ZEROTRAIN_ASSERT(metrics_);
  metrics_->append(line.dump() + "\n");
}

}  // namespace zerotrain
