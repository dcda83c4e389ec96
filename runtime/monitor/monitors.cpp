#include "runtime/monitor/monitors.h"

#include <array>
#include <cmath>

namespace zerotrain {
namespace {

constexpr std::string_view kTagPrefix = "Train/Samples/";
// Each metric's name in metrics.jsonl, and its name in TensorBoard and the CSV files.
constexpr auto kScalars = std::to_array<std::pair<const char*, const char*>>(
    {{"loss", "train_loss"},
     {"lr", "lr"},
     {"loss_scale", "loss_scale"},
     {"grad_norm", "grad_norm"},
     {"eval_loss", "eval_loss"},
     {"eval_token_accuracy", "eval_token_accuracy"},
     {"reward_margin", "reward_margin"},
     {"reward_accuracy", "reward_accuracy"},
     {"eval_reward_margin", "eval_reward_margin"},
     {"eval_reward_accuracy", "eval_reward_accuracy"},
     {"reward", "reward"},
     {"reward_std", "reward_std"},
     {"eval_reward", "eval_reward"},
     {"frac_reward_zero_std", "frac_reward_zero_std"},
     {"mean_completion_length", "mean_completion_length"},
     {"frac_cut_off", "frac_cut_off"},
     {"entropy", "entropy"},
     {"kl", "kl"},
     {"tokens_per_s", "tokens_per_s"},
     {"peak_reserved_bytes", "peak_reserved_bytes"}});

Path monitor_folder(const RunConfig::Text& folder, const Path& usual, const RunConfig::Text& job) {
  return (folder.value_or("").empty() ? usual : Path(*folder)) / *job;
}

Path table_of(const Path& folder, std::string_view name) {
  return folder / formatted("Train_Samples_{}.csv", name);
}

// Removes only the trailing rows, so that an earlier run's rows in the same file stay.
void truncate_rows_after(const Path& table, int64_t samples) {
  const File file = File::open_for_writing(table);
  const std::string text = file.read_rest();
  size_t end = text.rfind('\n') + 1;
  for (int64_t later = INT64_MAX; end > 1;) {
    const size_t begin = text.rfind('\n', end - 2) + 1;
    const int64_t at = std::strtoll(&text[begin], nullptr, 10);
    if (at <= samples || at >= std::exchange(later, at)) break;
    end = begin;
  }
  file.resize(static_cast<int64_t>(end));
}

// The earlier run may have had other monitors, or other names for its job.
void remove_earlier_files(const MonitorOptions& options) {
  std::vector<Path> folders;
  std::error_code missing;
  for (const char* section : {"tensorboard", "csv_monitor"}) {
    for (const auto& job : std::filesystem::directory_iterator(options.output / section, missing))
      folders.push_back(job.path());
  }
  for (const std::optional<Path>& folder : {options.tensorboard, options.csv}) {
    if (folder && folder->native().starts_with((options.output / "").native()))
      folders.push_back(*folder);
  }
  for (const Path& folder : folders) {
    if (!is_directory(folder)) continue;
    EventFile::remove_all_in(folder);
    for (const auto& [metric, name] : kScalars) remove(table_of(folder, name));
  }
}

}  // namespace

MonitorOptions::MonitorOptions(const RunConfig& config, Path run_folder)
    : output(std::move(run_folder)) {
  if (*config.tensorboard)
    tensorboard =
        monitor_folder(config.tensorboard_folder, output / "tensorboard", config.tensorboard_job);
  if (*config.csv_monitor)
    csv = monitor_folder(config.csv_folder, output / "csv_monitor", config.csv_job);
}

template <class Monitor>
void Monitors::unless_it_fails(std::optional<Monitor>& monitor,
                               const std::function<void()>& write) {
  try {
    write();
  } catch (const std::runtime_error& error) {
    monitor.reset();
    log_.warning(
        formatted("a monitor has failed, and training goes on without it: {}", error.what()));
  }
}

Monitors::Monitors(const MonitorOptions& options, int64_t samples_done, Earlier earlier, Log& log)
    : log_(log), csv_folder_(options.csv) {
  unless_it_fails(csv_folder_, [&] {
    if (earlier == Earlier::kReplaced) remove_earlier_files(options);
  });
  unless_it_fails(events_, [&] {
    if (!options.tensorboard) return;
    create_directories(*options.tensorboard);
    events_.emplace(*options.tensorboard, samples_done + 1);
  });
  unless_it_fails(csv_folder_, [&] {
    if (!csv_folder_) return;
    create_directories(*csv_folder_);
    for (const auto& [metric, name] : kScalars) {
      const Path table = table_of(*csv_folder_, name);
      break_hard_links(table);
      if (earlier == Earlier::kContinued && exists(table)) truncate_rows_after(table, samples_done);
    }
  });
}

void Monitors::add(const Json& metrics, int64_t samples) {
  std::vector<std::pair<std::string, double>> scalars;
  for (const auto& [metric, name] : kScalars) {
    if (!metrics.contains(metric)) continue;
    const double value = metrics[metric].is_null() ? NAN : metrics[metric].get<double>();
    scalars.emplace_back(formatted("{}{}", kTagPrefix, name), value);
    unless_it_fails(csv_folder_, std::bind_front(&Monitors::add_row, this, name, samples, value));
  }
  unless_it_fails(events_, [&] {
    if (events_) events_->add(samples, scalars);
  });
}

void Monitors::add_row(const std::string& name, int64_t samples, double value) {
  if (!csv_folder_) return;
  if (!tables_.contains(name))
    tables_.emplace(name, File::open_for_writing(table_of(*csv_folder_, name)));
  const File& table = tables_.at(name);
  table.append(formatted("{}{},{}\n", table.size() == 0 ? formatted("step,{}\n", name) : "",
                         samples, value));
}

}  // namespace zerotrain
