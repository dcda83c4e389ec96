#include "runtime/output/output_folder.h"

#include <fstream>

#include "checkpoint/export/model_folder.h"
#include "checkpoint/saving/checkpoint.h"
#include "checkpoint/saving/checkpoint_folder.h"
#include "core/checksum.h"
#include "runtime/monitor/report.h"

namespace zerotrain {
namespace {

constexpr const char* kConfig = "config.json";
constexpr const char* kLaterConfig = "config.resolved.json";
constexpr const char* kReport = "report.html";

void replace_file(const Path& path, std::string_view contents) {
  write_file(staging_name(path), contents);
  publish(staging_name(path), path);
}

Path topmost_missing(const Path& folder) {
  Path missing;
  for (Path at = weakly_canonical(absolute(folder / "")).parent_path(); !exists(at);
       at = at.parent_path())
    missing = at;
  return missing;
}

Json json_or_null(const std::string& text) {
  try {
    return parse_json(text, {});
  } catch (const InputError&) {
    return {};
  }
}

// A crash may have truncated the file's only line.
bool is_metrics(const std::string& start) {
  const size_t end = start.find('\n');
  if (end == std::string::npos) return start.empty() || (start[0] == '{' && !Json::accept(start));
  const Json line = json_or_null(start.substr(0, end));
  return line.contains("step") && line.contains("peak_reserved_bytes");
}

bool is_completions(const std::string& start) {
  const Json line = json_or_null(start.substr(0, start.find('\n')));
  return line.is_null()
             ? is_metrics(start)
             : line.contains("step") && line.contains("logprobs") && line.contains("ended");
}

// Every run records these two flags, whether or not they are given.
bool is_record(const std::string& text) {
  const Json flags =
      json_or_null(text).contains("zerotrain") ? json_or_null(text)["zerotrain"] : Json();
  return flags.contains("from_scratch") && flags.contains("no_export");
}

bool is_report(const std::string& start) {
  return start.starts_with("<!doctype html>\n") &&
         start.find("\n<title>zerotrain: ") != std::string::npos;
}

bool is_file_that(bool (*is_ours)(const std::string&), const Path& file) {
  return is_regular_file(symlink_status(file)) && is_ours(read_start_of(file, 1 << 22));
}

void refuse_unless(bool (*is_ours)(const std::string&), const Path& file) {
  if (!exists(symlink_status(file)) || is_file_that(is_ours, file)) return;
  throw InputError(
      "{} holds a {} that no run wrote, and a run would replace it; move it, or choose another "
      "--output",
      file.parent_path().string(), file.filename().string());
}

File create_and_lock(const Path& root) {
  if (exists(root) && !is_directory(root))
    throw InputError("--output {} is a file; name a folder", root.string());
  std::error_code error;
  create_directories(root, error);
  if (error)
    throw InputError("cannot create the output folder {}: {}", root.string(), error.message());
  File folder = File::open_folder(root);
  if (!folder.try_lock())
    throw InputError("another job is writing to {}; choose another --output", root.string());
  return folder;
}

}  // namespace

std::optional<File> OutputFolder::claim_for_a_model(const Path& folder) {
  const Path place = weakly_canonical(absolute(folder / "")).lexically_normal();
  const Path target = place.has_filename() ? place : place.parent_path();
  const Path root = target.parent_path();
  if (root == checkpoints_in(root.parent_path()) && target.filename().string().starts_with("step-"))
    throw InputError("{} would be taken for a checkpoint; choose another folder", folder.string());
  if (Checkpoint::is_at(root))
    throw InputError("{} is inside a checkpoint; choose another folder", folder.string());
  if ((target != model_in(root) && target != adapter_in(root)) || !is_directory(root))
    return std::nullopt;
  File lock = File::open_folder(root);
  if (!lock.try_lock())
    throw InputError("another job is writing to {}; choose another folder", root.string());
  return lock;
}

OutputFolder::OutputFolder(Path root, const Permission& permission)
    : root_(std::move(root)),
      created_(topmost_missing(root_)),
      lock_(create_and_lock(root_)),
      config_file_(permission.config_file) {
  refuse_foreign_files();
  const bool has_checkpoints = !list_checkpoints(checkpoints_in(root_)).empty();
  holds_export_ = ModelFolder(model_in(root_)).holds_own_model() ||
                  ModelFolder(adapter_in(root_)).holds_own_model();
  const bool has_steps = exists(metrics_in(root_)) && file_size(metrics_in(root_)) > 0;
  holds_earlier_run_ = has_checkpoints || holds_export_ || has_steps;
  if (holds_earlier_run_ && !permission.overwrite && !permission.resume) {
    throw InputError(
        "{} holds an earlier run. Choose another --output{}, or replace it with --overwrite",
        root_.string(), has_checkpoints ? ", continue it with --resume auto" : "");
  }
}

OutputFolder::~OutputFolder() {
  std::error_code not_empty;
  for (Path at = canonical(root_, not_empty);
       !created_.empty() && at != created_.parent_path() && remove(at, not_empty);)
    at = at.parent_path();
}

void OutputFolder::refuse_foreign_files() const {
  std::error_code missing;
  if (!config_file_ || !equivalent(*config_file_, root_ / kConfig, missing))
    refuse_unless(is_record, root_ / kConfig);
  refuse_unless(is_record, root_ / kLaterConfig);
  refuse_unless(is_metrics, metrics_in(root_));
  refuse_unless(is_report, root_ / kReport);
}

std::optional<int64_t> OutputFolder::first_logged_step() const {
  std::ifstream lines(metrics_in(root_));
  std::string text;
  std::getline(lines, text);
  const Json line = json_or_null(text);
  if (!line.contains("step") || !line["step"].is_number()) return std::nullopt;
  return line["step"].get<int64_t>();
}

// The checksum leaves out the timings, so that equal runs write equal files.
std::string OutputFolder::history(int64_t last_step) const {
  Checksum course;
  int64_t step = 0;
  std::ifstream lines(metrics_in(root_));
  for (std::string text; std::getline(lines, text);) {
    Json line = Json::parse(text, nullptr, /*allow_exceptions=*/false);
    if (!line.contains("step") || !line["step"].is_number() || line["step"] > last_step) break;
    step = line["step"];
    course.add(Json{line["loss"], line["lr"]}.dump());
  }
  return formatted("{} {}", step, course.hex());
}

// An export that records no history counts as current if it is no older than the metrics.
std::optional<int64_t> OutputFolder::step_of_export(const Path& folder) const {
  const ModelFolder model(folder);
  const std::optional<std::string> recorded = model.history();
  if (!recorded) return std::nullopt;
  const bool has_metrics = exists(metrics_in(root_));
  const std::string logged = has_metrics ? history() : *recorded;
  const bool is_current =
      recorded->empty() ? has_metrics && model.written_at() >= last_write_time(metrics_in(root_))
                        : *recorded == logged;
  return is_current ? parse_count(logged.substr(0, logged.find(' '))) : std::nullopt;
}

Json OutputFolder::earlier_config() const {
  for (const char* name : {kLaterConfig, kConfig}) {
    if (exists(root_ / name) && is_record(read_text_file(root_ / name)))
      return read_json_object(root_ / name);
  }
  return {};
}

bool OutputFolder::is_own_place(const Path& path) const {
  const Path inside = weakly_canonical(absolute(path)).lexically_relative(canonical(root_));
  const Path top = root_ / *inside.begin();
  return top == root_ / kConfig || top == root_ / kLaterConfig || top == root_ / kReport ||
         top == metrics_in(root_) || top == completions_in(root_) || top == model_in(root_) ||
         top == adapter_in(root_) || top == checkpoints_in(root_);
}

void OutputFolder::begin(const Json& config, int64_t last_step, const Inputs& inputs) try {
  refuse_foreign_files();
  metrics_.emplace(metrics_in(root_), last_step);
  const bool reads_first = inputs.has(root_ / kConfig);
  if (!inputs.has(root_ / kLaterConfig)) remove(root_ / kLaterConfig);
  if (!reads_first || earlier_config() != config)
    replace_file(root_ / (reads_first ? kLaterConfig : kConfig), indented(config) + "\n");
  remove(root_ / kReport);
} catch (const DiskFull& error) {
  throw DiskFull("{}. Make room for the run, and start it again", error.what());
}

void OutputFolder::write_report(const RunFacts& facts) const {
  refuse_unless(is_report, root_ / kReport);
  replace_file(root_ / kReport, render_report(facts, metrics_in(root_)));
}

void OutputFolder::check_completions() const {
  refuse_unless(is_completions, completions_in(root_));
}

void OutputFolder::begin_completions(bool is_wanted, int64_t last_step) {
  const Path file = completions_in(root_);
  if (is_wanted) {
    check_completions();
    completions_.emplace(file, last_step);
  } else if (holds_earlier_run_ && is_file_that(is_completions, file) &&
             StepLog(file, last_step).is_empty()) {
    remove(file);
  }
}

void OutputFolder::add_metrics(const Json& line, Log& log) {
  metrics_.value().add(line);
  flush_metrics(log);
}

void OutputFolder::add_completions(std::span<const Json> lines) {
  if (!completions_) return;
  for (const Json& line : lines) completions_->add(line);
}

void OutputFolder::flush_metrics(Log& log) {
  if (completions_) completions_->flush(log);
  if (metrics_) metrics_->flush(log);
}

}  // namespace zerotrain
