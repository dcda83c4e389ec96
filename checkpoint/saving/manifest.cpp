#include "checkpoint/saving/manifest.h"

#include <cmath>

#include "checkpoint/formats/safetensors.h"
#include "core/checksum.h"

namespace zerotrain {
namespace {

constexpr const char* kFormat = "zerotrain-checkpoint";

// The file starts with this, the checksum's digits, and then the bytes that the checksum covers.
constexpr std::string_view kOpening = R"({"checksum":")";
constexpr size_t kChecksumDigits = 16;

void expect(bool condition, std::string_view what) {
  if (!condition) throw InputError("it has an impossible {}", what);
}

ExportedTensor tensor_from(const Json& json) {
  const std::optional<DType> dtype = parse_dtype(json.at("export_dtype").get<std::string>());
  ExportedTensor tensor{json.at("name"), json.at("shape"), json.at("export_name"),
                        dtype.value_or(DType::kFp64), json.value("frozen", false)};
  tensor.nf4 = json.value("nf4", false);
  expect(json.at("export_dtype") == name_of(tensor.dtype), "type");
  int64_t count = 1;
  for (const int64_t size : tensor.shape) {
    expect(size > 0 && size <= kLargestTensor / count, "shape");
    count *= size;
  }
  if (!json.contains("export_parts")) return tensor;
  json["export_parts"].get_to(tensor.stored_parts);
  expect(!tensor.stored_parts.empty() && tensor.shape.size() == 3 &&
             count / tensor.shape.back() % std::ssize(tensor.stored_parts) == 0,
         "list of parts");
  return tensor;
}

Slice slice_from(const Json& json, const std::map<std::string, Shape>& shapes) {
  const auto shape = shapes.find(json.at("tensor"));
  expect(shape != shapes.end(), "tensor name");
  const Json& box = json.at("box");
  const Json& range = json.at("range");
  Slice slice{shape->first,
              shape->second,
              {box.at(0), box.at(1), box.at(2), box.at(3)},
              {range.at(0), range.at(1)}};
  const auto& [offset, run, stride, count] = slice.box;
  const int64_t size = element_count(slice.shape);
  expect(offset >= 0 && offset < size && run > 0 && run <= stride && stride <= size && count > 0 &&
             count <= size / stride && offset + (count - 1) * stride + run <= size,
         "box");
  expect(slice.range.begin >= 0 && !slice.range.empty() && slice.range.end <= slice.box.size(),
         "range");
  return slice;
}

FileRecord file_record_from(const Json& json, const std::map<std::string, Shape>& shapes) {
  FileRecord record{json.at("name"), json.at("bytes"), json.at("checksum")};
  expect(is_inside_folder(record.name), "file name");
  if (!json.contains("state")) return record;
  for (const StateKind kind : kStateKinds) {
    if (json["state"] == name_of(kind)) record.state = kind;
  }
  expect(record.state.has_value(), "kind of state");
  for (const Json& slice : json.at("slices")) record.slices.push_back(slice_from(slice, shapes));
  return record;
}

Grouping grouping_from(const Json& json) {
  const BatchShape shape{json.at("micro_batch"), json.at("accumulation"), json.at("data_ranks")};
  const PassBounds bounds{json.at("pass_tokens"), json.at("tile_tokens")};
  expect(bounds.tile_tokens >= (bounds.fills() ? 1 : 0) && bounds.tile_tokens <= bounds.tokens,
         "bound on passes");
  const int64_t samples = json.value("samples", shape.global_batch());
  expect(std::min({shape.micro_batch, shape.accumulation, shape.data_ranks, samples}) > 0, "batch");
  return {shape, bounds, samples};
}

Json grouping_to_json(const Grouping& grouping) {
  return {
      {"micro_batch", grouping.shape.micro_batch}, {"accumulation", grouping.shape.accumulation},
      {"data_ranks", grouping.shape.data_ranks},   {"samples", grouping.step_samples()},
      {"pass_tokens", grouping.bounds.tokens},     {"tile_tokens", grouping.bounds.tile_tokens}};
}

// JSON has null for a loss that is not finite.
ValidationProgress validation_from(const Json& json) {
  const auto loss = [&](const char* key) {
    return json.at(key).is_null() ? NAN : json[key].get<double>();
  };
  return {json.at("fingerprint"), loss("initial_loss"),  json.at("best_step"),  loss("best_loss"),
          json.at("since_best"),  json.at("keeps_best"), json.at("best_folder")};
}

Json validation_to_json(const ValidationProgress& validation) {
  return {{"fingerprint", validation.fingerprint}, {"initial_loss", validation.initial_loss},
          {"best_step", validation.best_step},     {"best_loss", validation.best_loss},
          {"since_best", validation.since_best},   {"keeps_best", validation.keeps_best},
          {"best_folder", validation.best_folder}};
}

Manifest manifest_from(const Json& json) {
  const Json& scaler = json.at("loss_scaler");
  const Json& data = json.at("data");
  Manifest manifest{.save_id = json.at("save_id"),
                    .ranks = json.at("ranks"),
                    .engine = EngineProgress{json.at("step"),
                                             json.at("updates"),
                                             {scaler.at("scale"), scaler.at("overflow_budget"),
                                              scaler.at("clean_steps")},
                                             json.value("optimizer", "Adam")},
                    .data = DataProgress{data.at("fingerprint"),
                                         data.at("samples"),
                                         data.at("seed"),
                                         data.at("shuffled"),
                                         {data.at("epoch"), data.at("sample")}},
                    .base_fingerprint = json.at("base_fingerprint"),
                    .base_model = json.value("base_model", ""),
                    .base_revision = json.value("base_revision", "")};
  manifest.engine.dtype = parse_dtype(json.value("dtype", ""));
  if (json.contains("head_rows")) manifest.engine.head_rows = json["head_rows"].get<int64_t>();
  expect(manifest.engine.head_rows.value_or(1) > 0, "count of the head's rows");
  if (json.value("cudnn_attention", false)) manifest.engine.attention = AttentionChoice::kCudnn;
  if (data.contains("clock")) manifest.data.clock = data["clock"].get<int64_t>();
  manifest.data.rules = data.value("rules", 0);
  if (data.contains("commits")) data["commits"].get_to(manifest.data.commits);
  if (data.contains("fitted_length"))
    manifest.data.fitted_length = data["fitted_length"].get<int64_t>();
  if (data.contains("grouping")) manifest.data.grouping = grouping_from(data["grouping"]);
  if (data.contains("generation")) data["generation"].get_to(manifest.data.generation.emplace());
  if (data.contains("validation")) manifest.data.validation = validation_from(data["validation"]);
  manifest.data.former_bests = data.value("former_bests", std::vector<int64_t>());
  manifest.data.reference = data.value("reference", "");
  if (data.contains("nominal_samples"))
    manifest.data.nominal_samples = data["nominal_samples"].get<int64_t>();
  manifest.data.unscored_metrics = data.value("unscored_metrics", "");
  manifest.settings = json.value("settings", Json());
  manifest.automatic = json.value("automatic", false);
  const DataPosition& position = manifest.data.position;
  expect(position.epoch >= 0 && position.sample >= 0 &&
             position.sample < std::max<int64_t>(manifest.data.samples, 1),
         "data position");
  expect(manifest.engine.updates >= 0 && manifest.engine.step >= manifest.engine.updates, "step");

  std::map<std::string, Shape> shapes;
  for (const Json& entry : json.at("tensors")) {
    const ExportedTensor& tensor = manifest.tensors.emplace_back(tensor_from(entry));
    shapes[tensor.name] = tensor.shape;
  }
  for (const Json& entry : json.at("files"))
    manifest.files.push_back(file_record_from(entry, shapes));
  return manifest;
}

}  // namespace

std::string_view name_of(StateKind kind) {
  constexpr std::array kNames = {"weights", "first_moment", "second_moment"};
  return kNames.at(static_cast<size_t>(kind));
}

Json file_record_to_json(const FileRecord& record) {
  Json json = {{"name", record.name}, {"bytes", record.bytes}, {"checksum", record.checksum}};
  if (!record.state) return json;
  json["state"] = name_of(*record.state);
  json["slices"] = Json::array();
  for (const auto& [tensor, shape, box, range] : record.slices) {
    json["slices"].push_back({{"tensor", tensor},
                              {"box", {box.offset, box.run, box.stride, box.count}},
                              {"range", {range.begin, range.end}}});
  }
  return json;
}

std::string encode_manifest(const Manifest& manifest, const Json& files) {
  Json tensors = Json::array();
  for (const ExportedTensor& tensor : manifest.tensors) {
    tensors.push_back({{"name", tensor.name},
                       {"shape", tensor.shape},
                       {"export_name", tensor.stored_name},
                       {"export_dtype", name_of(tensor.dtype)}});
    if (tensor.frozen) tensors.back()["frozen"] = true;
    if (tensor.nf4) tensors.back()["nf4"] = true;
    if (!tensor.stored_parts.empty()) tensors.back()["export_parts"] = tensor.stored_parts;
  }
  const LossScaler::State& scaler = manifest.engine.loss_scaler;
  const DataProgress& data = manifest.data;
  Json json = {{"format", kFormat},
               {"version", kCheckpointVersion},
               {"save_id", manifest.save_id},
               {"ranks", manifest.ranks},
               {"step", manifest.engine.step},
               {"updates", manifest.engine.updates},
               {"optimizer", manifest.engine.optimizer},
               {"loss_scaler",
                {{"scale", scaler.scale},
                 {"overflow_budget", scaler.overflow_budget},
                 {"clean_steps", scaler.clean_steps}}},
               {"data",
                {{"fingerprint", data.fingerprint},
                 {"samples", data.samples},
                 {"seed", data.seed},
                 {"shuffled", data.shuffled},
                 {"epoch", data.position.epoch},
                 {"sample", data.position.sample}}},
               {"base_fingerprint", manifest.base_fingerprint},
               {"base_model", manifest.base_model},
               {"tensors", tensors},
               {"files", files}};
  if (manifest.engine.head_rows) json["head_rows"] = *manifest.engine.head_rows;
  if (manifest.engine.attention == AttentionChoice::kCudnn) json["cudnn_attention"] = true;
  if (manifest.engine.dtype) json["dtype"] = name_of(*manifest.engine.dtype);
  if (!manifest.base_revision.empty()) json["base_revision"] = manifest.base_revision;
  if (data.clock) json["data"]["clock"] = *data.clock;
  json["data"]["rules"] = data.rules;
  if (!data.commits.empty()) json["data"]["commits"] = data.commits;
  if (data.fitted_length) json["data"]["fitted_length"] = *data.fitted_length;
  if (data.grouping) json["data"]["grouping"] = grouping_to_json(*data.grouping);
  if (data.generation) json["data"]["generation"] = *data.generation;
  if (data.validation) json["data"]["validation"] = validation_to_json(*data.validation);
  if (!data.former_bests.empty()) json["data"]["former_bests"] = data.former_bests;
  if (!data.reference.empty()) json["data"]["reference"] = data.reference;
  if (data.nominal_samples) json["data"]["nominal_samples"] = *data.nominal_samples;
  if (!data.unscored_metrics.empty()) json["data"]["unscored_metrics"] = data.unscored_metrics;
  if (!manifest.settings.is_null()) json["settings"] = manifest.settings;
  if (manifest.automatic) json["automatic"] = true;
  const std::string covered =
      formatted("\",{}\n", json.dump(-1, ' ', false, Json::error_handler_t::replace).substr(1));
  return formatted("{}{}{}", kOpening, Checksum().add(covered).hex(), covered);
}

Manifest decode_manifest(std::string_view text, const Path& file) {
  // Every version will open this way, so a newer checkpoint is not mistaken for a damaged one.
  const size_t covered = kOpening.size() + kChecksumDigits;
  if (!text.starts_with(kOpening) || text.size() < covered ||
      text.substr(kOpening.size(), kChecksumDigits) != Checksum().add(text.substr(covered)).hex()) {
    throw DamagedCheckpoint("{} does not match its checksum: it is damaged, or was edited",
                            file.string());
  }
  const Json json = parse_json(text, {file.string()});
  if (json.value("format", Json()) != kFormat ||
      json.value("version", Json()) != kCheckpointVersion) {
    throw InputError(
        "{} is in format version {}, and this zerotrain reads version {}; use a newer zerotrain",
        file.string(), excerpt(json.value("version", Json())), kCheckpointVersion);
  }
  try {
    return reading_json(kManifestFile, [&] { return manifest_from(json); });
  } catch (const InputError& error) {
    throw DamagedCheckpoint("{} is damaged: {}", file.string(), error.what());
  }
}

}  // namespace zerotrain
