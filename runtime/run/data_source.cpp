#include "runtime/run/data_source.h"

#include <algorithm>
#include <ctime>
#include <filesystem>

#include "data/chat/chat_template.h"
#include "data/readers/input_file.h"
#include "runtime/launch/agreement.h"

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

}  // namespace

int64_t window_of(const RunConfig& config, const Architecture& architecture) {
  const int64_t length =
      config.seq_len.value_or(std::min(architecture.max_positions, kDefaultMaxLength));
  if (length > architecture.max_positions && !architecture.extrapolates)
    config.seq_len.reject(
        formatted("this model has only {} positions", architecture.max_positions));
  return length;
}

// The data must then be read again, which a pipe cannot be.
bool may_fit_length(const RunConfig& config) {
  const auto can_be_read_again = [](const RunConfig::Texts& files) {
    return std::ranges::all_of(expand_globs(*files),
                               [](const Path& file) { return is_regular_file(file); });
  };
  return config.too_long.given() && !config.seq_len.given() && can_be_read_again(config.data) &&
         can_be_read_again(config.eval_data);
}

DataSource::DataSource(const RunConfig& config, const StoredModel& model, std::vector<int> cores,
                       Job& job)
    : options{.model_files = model.files,
              .vocabulary = model.architecture.vocabulary,
              .window = window_of(config, model.architecture),
              .max_length = config.seq_len.value_or(model.architecture.max_positions),
              .may_be_longer = model.architecture.extrapolates,
              .too_long = what_to_do_if_too_long(config),
              .template_variables = template_variables_of(config),
              .token_dtype = config.token_dtype.if_given(),
              .packing = *config.packing,
              .clock = std::stoll(job.exchange(std::to_string(noon_today())).front())},
      preparation{config.data_cache.if_given(), std::move(cores)} {
  if (!model.architecture.stop_ids.empty()) options.eos_id = model.architecture.stop_ids[0];
  if (config.chat_template.given())
    options.chat_template = read_chat_template(*config.chat_template);
}

Dataset DataSource::open(const RunConfig::Texts& files, Job& job, Log& log) const {
  files.require();
  Dataset dataset = open_dataset(*files, options, preparation, job, log);
  check_same({{formatted("the samples of --{}", files.flag().name),
               formatted("{}, with the checksum {}", dataset.size(), dataset.fingerprint())}},
             job);
  return dataset;
}

}  // namespace zerotrain
