#include "checkpoint/pretrained/vocabulary.h"

#include <ATen/ops/empty.h>

#include <future>

#include "text/tokenizer/description.h"
#include "text/unicode.h"

namespace zerotrain {
namespace {

at::Tensor mean_row(const TensorStore& store, const Slice& table, DType dtype) {
  const int64_t rows = table.shape[0];
  const int64_t columns = table.size() / rows;
  const int64_t rows_at_once = ceil_div(int64_t{1} << 19, columns);
  const at::Tensor chunk = at::empty({rows_at_once, columns}, at::kFloat);
  const at::Tensor sum = chunk.new_zeros({columns}, at::kDouble);
  for (int64_t first = 0; first < rows; first += rows_at_once) {
    const Range own{first, std::min(first + rows_at_once, rows)};
    store.read(table.subslice(own.scaled(columns)), DType::kFp32, chunk.data_ptr());
    sum.add_(chunk.narrow(0, 0, own.size()).sum(0, /*keepdim=*/false, at::kDouble));
  }
  return sum.div(rows).to(scalar_type(dtype));
}

// Only a rank that holds a new row reads the whole table, for the mean.
StoredSlice grown(const std::shared_ptr<const TensorStore>& store, const ExportedTensor& old,
                  const Shape& shape, Range renewed) {
  const Slice table = Slice::whole(old.name, old.shape);
  const DType dtype = store->find(old.name)->dtype;
  const int64_t columns = table.size() / old.shape[0];
  const std::shared_future<at::Tensor> mean =
      std::async(std::launch::deferred, [=] { return mean_row(*store, table, dtype); });
  return {.slice = Slice::whole(old.name, shape),
          .dtype = dtype,
          .file = store->find(old.name)->file,
          .expand = [=](Range elements, void* target) {
            if (const Range kept = elements.intersect(table.range); !kept.empty())
              store->read(table.subslice(kept), dtype, target);
            const at::Tensor values = host_view(target, elements.size(), dtype);
            for (int64_t row = elements.begin / columns; row * columns < elements.end; ++row) {
              if (row < table.shape[0] && (row < renewed.begin || row >= renewed.end)) continue;
              const Range own = elements.intersect({row * columns, (row + 1) * columns});
              values.narrow(0, own.begin - elements.begin, own.size())
                  .copy_(mean.get().narrow(0, own.begin - row * columns, own.size()));
            }
          }};
}

}  // namespace

void grow_vocabulary(StoredModel& model, Range ids) {
  Architecture& architecture = model.architecture;
  model.grown |= ids.end > architecture.vocabulary;
  architecture.grow_vocabulary(ids.end);
  if (!model.weights) return;
  const auto before = std::make_shared<const TensorStore>(model.weights->store);
  for (const TensorSpec& tensor : tensors_of(build_language_model(architecture))) {
    ExportedTensor& stored =
        *std::ranges::find(model.weights->tensors, tensor.name, &ExportedTensor::name);
    const bool is_renewed = tensor.name == architecture.names.embedding + ".weight" ||
                            tensor.name == architecture.names.head + ".weight";
    if (!is_renewed && tensor.shape == stored.shape) continue;
    model.weights->store.replace(grown(before, stored, tensor.shape, is_renewed ? ids : Range()));
    stored.shape = tensor.shape;
  }
}

void take_tables_of_adapter(StoredModel& model) {
  const std::vector<StoredSlice>& tables = model.adapter.value().tables;
  if (tables.empty()) return;
  const int64_t rows = tables[0].slice.shape[0];
  const int64_t before = model.architecture.vocabulary;
  if (rows > before + kMostNewTokens)
    throw InputError("{} has an embedding of too many rows, {}", tables[0].file->path().string(),
                     rows);
  if (rows > before) grow_vocabulary(model, {before, rows});
  model.grown |= rows != before;
  model.architecture.vocabulary = rows;
  if (!model.weights) return;
  for (const TensorSpec& tensor : tensors_of(build_language_model(model.architecture))) {
    ExportedTensor& stored =
        *std::ranges::find(model.weights->tensors, tensor.name, &ExportedTensor::name);
    for (const StoredSlice& table : tables) {
      if (table.slice.tensor != tensor.name) continue;
      model.weights->store.replace(table);
      stored.shape = table.slice.shape;
    }
    if (stored.shape == tensor.shape) continue;
    throw InputError(
        "{} does not fit this model, which needs {} of shape {}. Have PEFT merge the adapter first",
        tables[0].file->path().string(), tensor.name, describe(tensor.shape));
  }
}

void add_tokens(StoredModel& model, const std::vector<std::string>& tokens, Log& log) {
  const Json before = describe_tokenizer(model.files);
  std::set<std::string> known;
  for (const Json& token : before.value("added_tokens", Json()))
    known.insert(as_typed(token.at("content")));
  for (const std::string& token : tokens) {
    if (token.empty() || first_invalid_utf8(token))
      throw InputError("each of --add-tokens must be UTF-8 text, and not empty");
    if (known.insert(token).second) {
      model.files.new_tokens.push_back(token);
    } else {
      log.note(formatted("the tokenizer has {} already", excerpt(token)));
    }
  }
  const Range ids{std::min(size_of_tokenizer(before), model.architecture.vocabulary),
                  size_of_tokenizer(describe_tokenizer(model.files))};
  if (ids.end == size_of_tokenizer(before)) return;
  grow_vocabulary(model, model.new_ids = ids);
}

// Some published tokenizers have a token for padding or for images that their model has no row for.
std::optional<int64_t> vocabulary_of_extended_tokenizer(const CompanionFiles& files,
                                                        int64_t vocabulary) {
  try {
    const Json description = describe_tokenizer(files);
    const Json settings = files.tokenizer_settings();
    const int64_t size = size_of_tokenizer(description);
    int64_t extra = size - vocabulary;
    for (const Json& token : description.value("added_tokens", Json())) {
      const auto is_named = [&](const char* key) {
        const Json named = settings.value(key, Json());
        return token.at("content") == (named.contains("content") ? named["content"] : named);
      };
      if (token.at("id") >= vocabulary && (is_named("pad_token") || is_named("image_token")) &&
          !is_named("eos_token"))
        --extra;
    }
    return extra > 0 && extra <= kMostNewTokens ? std::optional(size) : std::nullopt;
  } catch (const InputError&) {
    return std::nullopt;  // data that needs the tokenizer will meet this error again
  }
}

}  // namespace zerotrain
