#include "runtime/data_source.h"

#include <ctime>

#include "data/chat_template.h"
#include "runtime/agreement.h"
#include "runtime/flags.h"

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

}  // namespace

int64_t read_max_length(Config& config, const Architecture& architecture) {
  const std::string key = flag_key("seq-len");
  const int64_t length = config.integer(
      key, std::min(architecture.max_positions, kDefaultMaxLength), {.least = 2, .most = 1 << 24});
  if (length > architecture.max_positions && !architecture.extrapolates)
    config.reject(key, formatted("this model has only {} positions", architecture.max_positions));
  return length;
}

DataSource::DataSource(Config& config, const Path& model_folder, const Architecture& architecture,
                       std::vector<int> cores, Job& job)
    : options{.model_folder = model_folder,
              .vocabulary = architecture.vocabulary,
              .max_length = read_max_length(config, architecture),
              .packing = config.boolean(flag_key("packing"), false),
              .clock = std::stoll(job.exchange(std::to_string(noon_today())).front())},
      preparation{config.optional_text(flag_key("data-cache")), std::move(cores)} {
  if (!architecture.stop_ids.empty()) options.eos_id = architecture.stop_ids[0];
  if (const std::optional<std::string> name = config.optional_text(flag_key("chat-template")))
    options.chat_template = read_chat_template(*name);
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
