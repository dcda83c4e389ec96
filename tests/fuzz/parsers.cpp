// libFuzzer targets for every parser of ours; `scripts/sanitize fuzz` runs them. An input may be
// refused with an InputError. Anything else that goes wrong is a finding.
#include <sys/mman.h>

#include "checkpoint/formats/torch_file.h"
#include "checkpoint/pretrained/weight_files.h"
#include "checkpoint/saving/manifest.h"
#include "core/yaml.h"
#include "data/encoding/chat_encoder.h"
#include "data/encoding/record_encoder.h"
#include "runtime/config/decide.h"
#include "text/unicode.h"

namespace zerotrain {
namespace {

// Writes the bytes to an in-memory file, which every call reuses.
Path file_with(std::string_view bytes) {
  static const File kFile =
      File::open_for_writing(formatted("/proc/self/fd/{}", ::memfd_create("input", 0)));
  kFile.resize(0);
  kFile.append(bytes);
  return kFile.path();
}

void fuzz_config(std::string_view bytes) {
  Log log;
  RunConfig config({.config_file = file_with(bytes)}, log);
  const MeshPosition position = decide_parallelism(config, {}, 0, 4, log).position;
  const DType dtype = decide_precision(config, {.has_bf16 = true}, log);
  OptimizerOptions optimizer = decide_optimizer(config);
  decide_zero(config, dtype, position, 64, optimizer, log);
  decide_recompute(config, log);
  decide_batch(config, position, log);
  decide_loss_scale(config, dtype);
  StoredModel model{.architecture = {.vocabulary = 100}};
  decide_tuning(config, model, /*training=*/true);
  if (const Schedule schedule = decide_schedule(config, 100, log)) schedule(7, optimizer);
  config.check_flags(command::kTrain);
  config.check_nothing_changes(config.record(), /*is_exported=*/true, /*has_checkpoint=*/false);
}

void fuzz_trainer_arguments(std::string_view bytes) {
  fuzz_config(indented(parse_yaml(std::string(bytes), "input")));
}

void fuzz_model_config(std::string_view bytes) { read_architecture(file_with(bytes)); }

void fuzz_safetensors(std::string_view bytes) {
  std::vector<StoredSlice> tensors = list_tensors_in(file_with(bytes));
  std::erase_if(tensors, [](const StoredSlice& tensor) { return tensor.foreign.has_value(); });
  const TensorStore store(tensors);
}

// The input gets a correct checksum, or the fuzzer would never reach the code behind that check.
void fuzz_manifest(std::string_view bytes) {
  decode_manifest(formatted(R"({{"checksum":"{}{})", Checksum().add(bytes).hex(), bytes),
                  "manifest.json");
}

void fuzz_pickle(std::string_view bytes) {
  if (!bytes.starts_with("PK")) return void(Pickle(bytes, "input").root());
  const TorchFile file(file_with(bytes));
  for (const auto& [name, tensor] : file.root().entries) file.locate(*tensor, name->text);
}

// The input is a tokenizer.json, a zero byte, and a text.
void fuzz_tokenizer(std::string_view bytes) {
  const size_t zero = std::min(bytes.find('\0'), bytes.size());
  const Tokenizer tokenizer =
      Tokenizer::from_json(parse_json(bytes.substr(0, zero), {"input"}), "input");
  if (!first_invalid_utf8(bytes.substr(zero)))
    tokenizer.decode(tokenizer.encode(bytes.substr(zero)));
}

void fuzz_template(std::string_view bytes) {
  static const Conversation kChat =
      conversation_in(
          jinja::Value::from_json(
              R"({"system": "é", "tools": [{"a": [1.5, null]}], "instruction": "Tide?", "output": " Ebb. "})"))
          .value();
  static const Tokenizer kTokenizer = Tokenizer::from_json(
      Json::parse(R"({"model": {"type": "BPE", "vocab": {"b": 0}, "merges": []},
                      "added_tokens": [{"id": 1, "content": "<|im_end|>"}]})"),
      "tokenizer");
  encode_chat(kChat, ChatTemplate({.source = std::string(bytes)}), kTokenizer, 1);
}

void fuzz_data(std::string_view bytes) {
  InputFile file(file_with(bytes));
  read_records(file, {.vocabulary = 100}, [](const Record& record) {
    if (first_invalid_utf8(record.bytes)) return;
    parse_json(record.bytes, {"input"});
    conversation_in(jinja::Value::from_json(record.bytes));
  });
}

void (*target)(std::string_view) = nullptr;

}  // namespace
}  // namespace zerotrain

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's names
extern "C" int LLVMFuzzerInitialize(const int* /*argc*/, char*** /*argv*/) {
  namespace zt = zerotrain;
  const std::map<std::string, void (*)(std::string_view)> targets = {
      {"config", zt::fuzz_config},
      {"model-config", zt::fuzz_model_config},
      {"safetensors", zt::fuzz_safetensors},
      {"manifest", zt::fuzz_manifest},
      {"pickle", zt::fuzz_pickle},
      {"tokenizer", zt::fuzz_tokenizer},
      {"template", zt::fuzz_template},
      {"data", zt::fuzz_data},
      {"trainer-arguments", zt::fuzz_trainer_arguments}};
  zt::target = targets.at(zt::environment("FUZZ_TARGET").value_or(""));
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    zerotrain::target({reinterpret_cast<const char*>(data), size});
  } catch (const zerotrain::InputError&) {  // NOLINT(bugprone-empty-catch)
  }
  return 0;
}
// NOLINTEND(readability-identifier-naming)
