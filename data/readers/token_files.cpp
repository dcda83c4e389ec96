#include "data/readers/token_files.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string_view>
#include <utility>

#include "core/error.h"
#include "text/unicode.h"

namespace zerotrain {
namespace {

struct IdType {
  std::string_view name;
  std::string_view numpy_code;
  size_t width;
};

constexpr auto kIdTypes = std::to_array<IdType>({{"uint8", "u1", 1},
                                                 {"uint16", "u2", 2},
                                                 {"int16", "i2", 2},
                                                 {"uint32", "u4", 4},
                                                 {"int32", "i4", 4},
                                                 {"uint64", "u8", 8},
                                                 {"int64", "i8", 8}});

IdType id_type_named(std::string_view name) {
  return *std::ranges::find(kIdTypes, name, &IdType::name);
}

struct IdLayout {
  IdType type;
  std::string_view stated_by;  // where the type came from, for messages
  bool big_endian = false;
  std::optional<int64_t> count;
  int64_t row = INT64_MAX;  // the number of ids in each text
};

constexpr std::string_view kByHeader = "its header";
constexpr std::string_view kByVocabulary = "the size of the model's vocabulary";
constexpr std::string_view kNumpyMagic = "\x93NUMPY";

template <class Number>
Number number_at(std::string_view bytes, size_t at) {
  Number number = 0;
  if (at + sizeof number <= bytes.size()) std::memcpy(&number, &bytes[at], sizeof number);
  return number;
}

// Returns what follows the key in the Python dictionary that a .npy file starts with.
std::string_view numpy_field(std::string_view header, std::string_view key) {
  const size_t colon = header.find(':', header.find(formatted("'{}'", key)));
  if (colon == std::string_view::npos) throw InputError("its header has no {}", key);
  return header.substr(std::min(header.find_first_not_of(" '(", colon + 1), header.size()));
}

std::vector<int64_t> numpy_shape(std::string_view header) {
  const std::string_view field = numpy_field(header, "shape");
  std::vector<int64_t> shape;
  for (const std::string& word : split(field.substr(0, field.find(')')), ',')) {
    if (!word.empty())
      std::from_chars(word.data(), word.data() + word.size(), shape.emplace_back());
  }
  return shape;
}

IdLayout take_numpy_header(std::string& start) {
  if (!start.starts_with(kNumpyMagic))
    throw InputError("it has no NumPy header. If it holds nothing but ids, name it *.bin");
  const bool first_version = number_at<uint8_t>(start, 6) == 1;
  const size_t size = first_version ? size_t{10} + number_at<uint16_t>(start, 8)
                                    : size_t{12} + number_at<uint32_t>(start, 8);
  if (size > start.size()) throw InputError("it ends inside its header. Copy it again");
  const std::string header = start.substr(0, size);
  start.erase(0, size);

  std::string_view code = numpy_field(header, "descr");
  code = code.substr(0, code.find('\''));
  const auto* type =
      std::ranges::find(kIdTypes, code.substr(code.empty() ? 0 : 1), &IdType::numpy_code);
  if (type == kIdTypes.end())
    throw InputError("its dtype is {}, and token ids are integers", code.substr(0, 20));
  const std::vector<int64_t> shape = numpy_shape(header);
  const bool has_rows = shape.size() == 2;
  if ((shape.size() != 1 && !has_rows) || std::ranges::min(shape) < 1 ||
      (has_rows && shape[0] > INT64_MAX / shape[1])) {
    throw InputError("its shape is ({}). Save one stream of ids, or a row for each text",
                     join(shape));
  }
  if (has_rows && numpy_field(header, "fortran_order").starts_with("True"))
    throw InputError("it is in Fortran order. Save numpy.ascontiguousarray of it");
  return {*type, kByHeader, code.starts_with('>'), shape[0] * (has_rows ? shape[1] : 1),
          shape.back()};
}

std::optional<IdLayout> take_llmc_header(std::string& start) {
  constexpr size_t kSize = 1024;
  constexpr int32_t kMagic16 = 20240520;
  constexpr int32_t kMagic32 = 20240801;
  const auto magic = number_at<int32_t>(start, 0);
  if (magic != kMagic16 && magic != kMagic32) return std::nullopt;
  if (start.size() < kSize) throw InputError("it ends inside llm.c's header. Copy it again");
  const IdLayout layout{.type = id_type_named(magic == kMagic16 ? "uint16" : "uint32"),
                        .stated_by = kByHeader,
                        .count = number_at<int32_t>(start, 8)};
  start.erase(0, kSize);
  return layout;
}

// Text must be detected, because pairs of letters, read as uint16, are ids in most vocabularies.
bool is_text(std::string_view bytes) {
  const bool has_control = std::ranges::any_of(bytes, [](unsigned char byte) {
    return byte < 0x20 && byte != '\n' && byte != '\r' && byte != '\t';
  });
  return bytes.size() >= 8 && !has_control &&
         !first_invalid_utf8(bytes.substr(0, character_start(bytes, bytes.size() - 1)));
}

IdLayout take_layout(std::string& start, bool numpy, const DataOptions& options) {
  const std::optional<IdLayout> stated =
      numpy || start.starts_with(kNumpyMagic) ? take_numpy_header(start) : take_llmc_header(start);
  const std::optional<std::string>& asked = options.token_dtype;
  if (stated && asked && id_type_named(*asked).width != stated->type.width)
    throw InputError("its header says {}, and --token-dtype says {}. Leave the flag out",
                     stated->type.name, *asked);
  if (stated) return *stated;
  if (asked != "uint8" && is_text(start))
    throw InputError("it holds text, not token ids. Name it *.txt or *.jsonl");
  if (asked) return {id_type_named(*asked), "--token-dtype"};
  return {id_type_named(options.vocabulary > 1 << 16 ? "uint32" : "uint16"), kByVocabulary};
}

std::vector<int64_t> ids_in(std::string_view bytes, const IdLayout& layout) {
  const size_t width = layout.type.width;
  const int unused = 64 - 8 * static_cast<int>(width);
  const bool is_signed = layout.type.name.starts_with("int");
  std::vector<int64_t> ids(bytes.size() / width);
  for (size_t i = 0; i < ids.size(); ++i) {
    uint64_t bits = 0;
    for (size_t byte = 0; byte < width; ++byte) {
      bits = bits << 8 |
             static_cast<uint8_t>(bytes[i * width + (layout.big_endian ? byte : width - 1 - byte)]);
    }
    ids[i] =
        is_signed ? static_cast<int64_t>(bits << unused) >> unused : static_cast<int64_t>(bits);
  }
  return ids;
}

// Detects ids that are wider than assumed: their upper halves are nearly all 0, and in real text
// every second token is not.
void check_not_wider(const std::vector<int64_t>& ids, const IdLayout& layout) {
  std::array<int64_t, 2> not_zero{};
  for (size_t i = 0; i < ids.size(); ++i) not_zero[i % 2] += ids[i] != 0 ? 1 : 0;
  if (not_zero[0] < 2 || not_zero[0] < 4 * not_zero[1]) return;
  throw InputError(
      "{} calls for {} ids, but then nearly every second one is 0. Say what they are, as in "
      "--token-dtype {}",
      layout.stated_by, layout.type.name, layout.type.width == 2 ? "uint32" : "int64");
}

void check_in_vocabulary(const std::vector<int64_t>& ids, int64_t before, const IdLayout& layout,
                         int64_t vocabulary) {
  const auto outside =
      std::ranges::find_if(ids, [&](int64_t id) { return id < 0 || id >= vocabulary; });
  if (outside == ids.end()) return;
  throw InputError(
      "token {} has the id {}, which is outside the model's vocabulary of {}. Tokenise with this "
      "model's tokenizer{}",
      before + (outside - ids.begin()) + 1, *outside, vocabulary,
      layout.stated_by == kByHeader
          ? ""
          : formatted(", or if the ids are not {}, give their --token-dtype", layout.type.name));
}

// Sends a record for each row that the ids reach into.
void hand_on(const std::vector<int64_t>& ids, int64_t before, int64_t row, const RecordSink& sink) {
  for (int64_t at = 0; at < std::ssize(ids);) {
    const int64_t left_in_row = row - (before + at) % row;
    const int64_t count = std::min(left_in_row, std::ssize(ids) - at);
    sink({.kind = Record::Kind::kIds,
          .last = count == left_in_row,
          .ids = {ids.begin() + at, ids.begin() + at + count}});
    at += count;
  }
}

}  // namespace

std::vector<std::string> token_dtype_names() {
  std::vector<std::string> names(kIdTypes.size());
  std::ranges::transform(kIdTypes, names.begin(), &IdType::name);
  return names;
}

void read_token_ids(InputFile& file, const DataOptions& options, const RecordSink& sink) {
  const auto naming_file = [&](const auto& step) {
    try {
      return step();
    } catch (const InputError& error) {
      throw InputError("{}: {}", file.path().string(), error.what());
    }
  };
  std::string bytes;
  if (!file.read_bytes(bytes)) throw EmptyFile("{} is empty", file.path().string());
  refuse_other_formats(bytes, file.path());
  const IdLayout layout =
      naming_file([&] { return take_layout(bytes, file.extension() == ".npy", options); });
  int64_t done = 0;
  do {
    constexpr size_t kEnoughToJudge = 256;
    const std::vector<int64_t> ids = ids_in(bytes, layout);
    bytes.erase(0, ids.size() * layout.type.width);
    naming_file([&] {
      if (layout.stated_by == kByVocabulary && (done == 0 || ids.size() >= kEnoughToJudge))
        check_not_wider(ids, layout);
      check_in_vocabulary(ids, done, layout, options.vocabulary);
    });
    hand_on(ids, std::exchange(done, done + std::ssize(ids)), layout.row, sink);
  } while (file.read_bytes(bytes));

  naming_file([&] {
    if (layout.count && done != *layout.count)
      throw InputError("its header counts {}, and it holds {}. Copy it again",
                       counted(*layout.count, "token"), done);
    if (!bytes.empty())
      throw InputError("it ends inside an id, which is {} according to {}. Copy it again",
                       layout.type.name, layout.stated_by);
  });
  sink({.kind = Record::Kind::kIds, .last = true});
}

}  // namespace zerotrain
