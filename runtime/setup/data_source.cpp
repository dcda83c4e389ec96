#include "runtime/setup/data_source.h"

#include <algorithm>
#include <ctime>
#include <filesystem>
#include <set>

#include "comm/job/progress_log.h"
#include "data/readers/columns.h"
#include "runtime/launch/agreement.h"
#include "text/chat/chat_template.h"

namespace zerotrain {
namespace {

constexpr int64_t kDefaultMaxLength = 2048;

// The local date at noon, counted as if it were UTC. It stands for a whole day, in any zone.
int64_t noon_today() {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  local.tm_hour = 12;
  local.tm_min = local.tm_sec = 0;
  return ::timegm(&local);
}

TooLong what_to_do_if_too_long(const RunConfig& config) {
  if (!config.too_long.given()) return config.seq_len.given() ? TooLong::kCut : TooLong::kRefuse;
  return *config.too_long == "cut" ? TooLong::kCut : TooLong::kDrop;
}

std::string template_variables_of(const RunConfig& config) {
  std::string text = config.chat_template_kwargs.value_or("{}");
  if (!Json::accept(text) || !parse_json(text, {"--chat-template-kwargs"}).is_object())
    config.chat_template_kwargs.reject(
        R"(it must be a JSON object, such as '{"enable_thinking": false}')");
  return text;
}

// A pipe can be read only once.
bool can_be_read_again(const RunConfig::Texts& names, Use use) {
  return std::ranges::all_of(find_data_files(*names, use), [](const Path& file) {
    return !exists(file) || is_regular_file(file);
  });
}

// A user who names the same files in both flags means to. A folder or a glob may hide that they
// share a file, so that is refused.
void check_held_out_is_not_trained_on(const RunConfig& config, Log& log) {
  std::error_code ignored;
  const auto identities = [&](const RunConfig::Texts& names, Use use) {
    std::set<Path> files;
    for (const Path& file : find_data_files(*names, use)) {
      if (is_regular_file(file, ignored)) files.insert(canonical(file));
    }
    return files;
  };
  const auto are_files = [&](const RunConfig::Texts& names) {
    return std::ranges::all_of(*names,
                               [&](const Path& name) { return is_regular_file(name, ignored); });
  };
  const std::set<Path> training = identities(config.data, Use::kTraining);
  std::vector<std::string> shared;
  std::ranges::set_intersection(training, identities(config.eval_data, Use::kHeldOut),
                                std::back_inserter(shared));
  if (shared.empty()) return;
  const std::string problem =
      formatted("--data also has {}, which is then not held out", first_few(shared));
  if (!are_files(config.data) || !are_files(config.eval_data))
    config.eval_data.reject(problem + ". Name other files, or use --eval-split");
  if (shared.size() < training.size()) log.warning(problem);
}

// A folder's name becomes part of the samples, which a user may not expect.
void note_partition_columns(const Sources& sources, const Columns& columns, Log& log) {
  std::set<std::string> names;
  for (const Path& file : files_of(sources)) {
    for (const auto& [name, value] : partition_of(file)) {
      if (!fields_from(name, columns).empty()) names.insert(name);
    }
  }
  if (!names.empty())
    log.note(formatted("the names of the data's folders give its records their {}", join(names)));
}

std::vector<double> data_weights_of(const RunConfig& config) {
  if (!config.data_weights.given()) return {};
  std::vector<double> weights = numbers_in(config.data_weights);
  if (weights.size() != (*config.data).size() ||
      !std::ranges::all_of(weights, [](double weight) { return weight > 0; }))
    config.data_weights.reject(formatted(
        "it must have a number above 0 for each of the {} of --data. Put a glob in quotes",
        counted(std::ssize(*config.data), "name")));
  return weights;
}

}  // namespace

int64_t seq_len_of(const RunConfig& config, const Architecture& architecture) {
  const int64_t length =
      config.seq_len.value_or(std::min(architecture.max_positions, kDefaultMaxLength));
  if (length > architecture.max_positions && !architecture.extrapolates)
    config.seq_len.reject(
        formatted("this model has only {} positions", architecture.max_positions));
  return length;
}

// Fitting the length reads the data a second time, so no input may be a pipe.
bool may_fit_length(const RunConfig& config) {
  return config.too_long.given() && !config.seq_len.given() &&
         can_be_read_again(config.data, Use::kTraining) &&
         can_be_read_again(config.eval_data, Use::kHeldOut);
}

DataSource::DataSource(const RunConfig& config, const StoredModel& model, std::vector<int> cores,
                       Job& job)
    : options{.model_files = model.files,
              .vocabulary = model.architecture.vocabulary,
              .seq_len = seq_len_of(config, model.architecture),
              .max_length = config.seq_len.value_or(model.architecture.max_positions),
              .may_be_longer = model.architecture.extrapolates,
              .too_long = what_to_do_if_too_long(config),
              .cuts_texts = *config.cut_texts,
              .train_on = *config.train_on,
              .template_variables = template_variables_of(config),
              .token_dtype = config.token_dtype.if_given(),
              .packing = *config.packing,
              .clock = std::stoll(job.exchange(std::to_string(noon_today())).front()),
              .columns = parse_columns(*config.columns),
              .skips_bad_records = *config.skip_bad_records,
              .pairs = traits_of(*config.objective).takes_pairs},
      preparation{config.data_cache.if_given(), std::move(cores)},
      config_(config) {
  if (options.pairs && options.packing)
    config.packing.reject("a pair is one sample, and passes are filled without it. Leave it out");
  if (!model.architecture.stop_ids.empty()) options.eos_id = model.architecture.stop_ids[0];
  if (config.chat_template.given())
    options.chat_template = read_chat_template(*config.chat_template);
  if (config.chat_template_text.given()) {
    config.chat_template.refuse("--chat-template-text gives the template already. Keep one");
    options.chat_template = *config.chat_template_text;
  }
  if ((options.pairs && options.train_on == TrainOn::kAll) ||
      (config.trains_on_own_answers() && options.train_on != TrainOn::kAnswers))
    config.train_on.reject("this objective trains only on answers. Leave it out");
  if (!config.trains_on_own_answers()) return;
  if (options.packing)
    config.packing.reject(
        "each prompt is answered alone, and passes are filled without it. Leave it out");
  if (config.too_long.if_given() == "cut")
    config.too_long.reject(
        "a prompt cannot be truncated, since its end is the question. Use --too-long drop");
  take_prompts(nullptr);
}

void DataSource::take_prompts(std::function<void(const EncodedPrompt&)> check) {
  options.prompts = PromptOptions{*config_.chat, config_.system.if_given(), std::move(check)};
  options.pairs = options.packing = false;
  if (options.too_long == TooLong::kCut) options.too_long = TooLong::kRefuse;
}

Dataset DataSource::training(Job& job, Log& log) {
  if (config_.eval_data.given()) check_held_out_is_not_trained_on(config_, log);
  const std::vector<double> weights = data_weights_of(config_);
  if (config_.eval_split.given() && !can_be_read_again(config_.data, Use::kTraining))
    config_.eval_split.reject(
        "it reads --data twice, and a pipe can be read only once. Save the data to a file");
  DataOptions own = options;
  own.selection.from = config_.eval_split.value_or(0);
  Dataset dataset = open(config_.data, Use::kTraining, own, job, log);
  if (!weights.empty()) dataset.mix(weights);
  return dataset;
}

std::optional<Dataset> DataSource::held_out(Job& job, Log& log) {
  DataOptions own = options;
  if (config_.eval_data.given()) {
    own.columns_are_optional = true;
    return open(config_.eval_data, Use::kHeldOut, own, job, log);
  }
  if (!config_.eval_split.given()) return std::nullopt;
  own.selection.to = *config_.eval_split;
  Dataset dataset = open(config_.data, Use::kTraining, own, job, log);
  log.note(formatted("holding out {}", counted(dataset.provenance().records, "record")));
  return dataset;
}

Sources DataSource::find(const RunConfig::Texts& files, Use use, Job& job, Log& log) {
  ProgressLog advancing(log, job);
  Sources sources;
  for (const std::string& name : *files)
    sources.push_back(is_hub_dataset(name) ? fetch_dataset(name, use, commits, advancing)
                                           : find_data_files(name, use, log));
  note_partition_columns(sources, options.columns, log);
  return config_.data_weights.given() ? sources : Sources{files_of(sources)};
}

Dataset DataSource::open(const RunConfig::Texts& files, Use use, const DataOptions& own, Job& job,
                         Log& log) {
  files.require();
  const auto find_files = [&] { return find(files, use, job, log); };
  Dataset dataset = open_dataset(find_files, (*files).front(), own, preparation, job, log);
  commits = Json::parse(job.exchange(Json(commits).dump()).front());
  check_same({{formatted("the samples of --{}", files.flag().name),
               formatted("{}, with the checksum {}", dataset.size(), dataset.fingerprint())}},
             job);
  return dataset;
}

}  // namespace zerotrain
