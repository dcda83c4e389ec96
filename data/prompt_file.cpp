#include "data/prompt_file.h"

#include "core/checksum.h"
#include "data/encoding/bad_records.h"
#include "data/encoding/record_encoder.h"
#include "data/encoding/tokenize.h"

namespace zerotrain {
namespace {

// Its size, and then the prompt as CBOR.
std::string serialized(const EncodedPrompt& prompt) {
  std::string bytes;
  Json::to_cbor({prompt.ids, prompt.is_chat, prompt.reference ? Json(*prompt.reference) : Json(),
                 prompt.columns},
                bytes);
  const auto size = std::bit_cast<std::array<char, sizeof(int64_t)>>(std::ssize(bytes));
  return bytes.insert(0, size.data(), size.size());
}

}  // namespace

EncodedPrompt PromptFile::Reader::next() {
  int64_t size = 0;
  file_.read_at(offset_, &size, sizeof size);
  std::string bytes(size, '\0');
  file_.read_at(offset_ + int64_t{sizeof size}, bytes.data(), size);
  offset_ += int64_t{sizeof size} + size;
  const Json stored = Json::from_cbor(bytes);
  return {stored[0], stored[1],
          stored[2].is_null() ? std::nullopt : std::optional(stored[2].get<std::string>()),
          stored[3]};
}

PromptFile::PromptFile(const std::vector<Path>& files, const DataOptions& options,
                       const PromptOptions& how, const Check& check, Log& log)
    : file_(File::create_unnamed(std::filesystem::temp_directory_path())) {
  RecordEncoder encoder(options);
  BadRecords bad;
  Checksum checksum;
  const auto add = [&](const Record& record, const std::string& file) {
    if (record.kind == Record::Kind::kBad) throw InputError("{}", record.bytes);
    const EncodedPrompt prompt = encoder.encode_prompt(record, file, how);
    const std::string place = formatted("{}, line {}", file, record.line);
    try {
      check(prompt, place);
    } catch (const InputError& error) {
      throw InputError("{}: {}", place, error.what());
    }
    const std::string bytes = serialized(prompt);
    file_.append(bytes);
    checksum.add(bytes);
    ++size_;
  };
  const auto refuse_bad_records = [&] {
    throw EncoderUnusable("{}{}", bad.describe(),
                          size_ > 0 ? "\n  --skip-bad-records leaves such records out" : "");
  };

  const int64_t total = stored_bytes(files);
  int64_t done = 0;
  for (const Path& path : files) {
    try {
      InputFile file(path);
      read_records(file, options, [&](const Record& record) {
        try {
          add(record, path);
        } catch (const EncoderUnusable&) {
          throw;
        } catch (const InputError& error) {
          bad.add(path, record.line, error.what());
          if (bad.count() > BadRecords::kMostListed && !options.skips_bad_records)
            refuse_bad_records();
        }
        log.progress("tokenising", std::min(done + file.position(), total - 1), total);
      });
    } catch (const EmptyFile& empty) {
      // Tools that write shards leave empty files.
      if (files.size() == 1) throw;
      log.warning(empty.what());
    }
    done += stored_bytes({path});
  }
  if (bad.count() > 0 && (!options.skips_bad_records || size_ == 0)) refuse_bad_records();
  if (size_ == 0) throw InputError("the data has no records");
  encoder.check_columns_were_found();
  if (bad.count() > 0)
    log.warning(
        formatted("left out {}:\n  {}", counted(bad.count(), "bad record"), bad.describe()));
  fingerprint_ = checksum.hex();
}

}  // namespace zerotrain
