#include "runtime/run/data_source.h"

#include <algorithm>
#include <ctime>
#include <filesystem>

#include "data/chat/chat_template.h"
#include "data/readers/input_file.h"
#include "data/readers/token_files.h"
#include "runtime/config/flags.h"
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

TooLong read_too_long(Config& config) {
  const std::string key = flag_key("too-long");
  if (!config.is_decided(key))
    return config.is_decided(flag_key("seq-len")) ? TooLong::kCut : TooLong::kRefuse;
  return config.choice(key, std::nullopt, {"cut", "drop"}) == "cut" ? TooLong::kCut
                                                                    : TooLong::kDrop;
}

std::string read_template_variables(const Config& config) {
  const std::string key = flag_key("chat-template-kwargs");
  if (!config.is_decided(key)) return "{}";
  std::string text = as_typed(config.value(key));
  if (!Json::accept(text) || !parse_json(text, {"--chat-template-kwargs"}).is_object())
    config.reject(key, R"(it must be a JSON object, such as '{"enable_thinking": false}')");
  return text;
}

}  // namespace

// The default is not written back, since in the run's record it would ask for cuts.
int64_t read_max_length(Config& config, const Architecture& architecture) {
  const std::string key = flag_key("seq-len");
  const int64_t length = config.optional_integer(key, {.least = 2, .most = 1 << 24})
                             .value_or(std::min(architecture.max_positions, kDefaultMaxLength));
  if (length > architecture.max_positions && !architecture.extrapolates)
    config.reject(key, formatted("this model has only {} positions", architecture.max_positions));
  return length;
}

DataSource::DataSource(Config& config, const CompanionFiles& model_files,
                       const Architecture& architecture, std::vector<int> cores, Job& job)
    : options{.model_files = model_files,
              .vocabulary = architecture.vocabulary,
              .window = read_max_length(config, architecture),
              .may_be_longer = architecture.extrapolates,
              .too_long = read_too_long(config),
              .template_variables = read_template_variables(config),
              .packing = config.boolean(flag_key("packing"), false),
              .clock = std::stoll(job.exchange(std::to_string(noon_today())).front())},
      preparation{config.optional_text(flag_key("data-cache")), std::move(cores)} {
  options.max_length =
      config.is_decided(flag_key("seq-len")) ? options.window : architecture.max_positions;
  if (const std::string key = flag_key("token-dtype"); config.is_decided(key))
    options.token_dtype = config.choice(key, std::nullopt, token_dtype_names());
  if (!architecture.stop_ids.empty()) options.eos_id = architecture.stop_ids[0];
  if (const std::optional<std::string> name = config.optional_text(flag_key("chat-template")))
    options.chat_template = read_chat_template(*name);
}

// The data must then be read again, which a pipe cannot be.
bool DataSource::may_fit_length(Config& config) {
  const auto can_be_read_again = [&](const char* flag) {
    return std::ranges::all_of(expand_globs(config.texts(flag_key(flag))),
                               [](const Path& file) { return is_regular_file(file); });
  };
  return config.is_decided(flag_key("too-long")) && !config.is_decided(flag_key("seq-len")) &&
         can_be_read_again("data") && can_be_read_again("eval-data");
}

Dataset DataSource::open(Config& config, std::string_view flag, Job& job, Log& log) const {
  require_flag(config, flag);
  Dataset dataset = open_dataset(config.texts(flag_key(flag)), options, preparation, job, log);
  check_same({{formatted("the samples of --{}", flag),
               formatted("{}, with the checksum {}", dataset.size(), dataset.fingerprint())}},
             job);
  return dataset;
}

}  // namespace zerotrain
