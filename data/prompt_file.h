// The prompts of some data files. They are encoded once, into a temporary file, so that a bad
// record is found before the model loads, and so that memory does not grow with their number.
#pragma once

#include "data/encoding/prompts.h"
#include "zerotrain/observer.h"

namespace zerotrain {

class PromptFile {
 public:
  // It may throw InputError, which makes the record a bad one. `place` is such as "a.jsonl, line
  // 3".
  using Check = std::function<void(const EncodedPrompt& prompt, const std::string& place)>;

  // Throws InputError.
  PromptFile(const std::vector<Path>& files, const DataOptions& options, const PromptOptions& how,
             const Check& check, Log& log);

  int64_t size() const { return size_; }
  // A checksum of the prompts and their columns.
  const std::string& fingerprint() const { return fingerprint_; }

  // Reads the prompts in order.
  class Reader {
   public:
    explicit Reader(const PromptFile& prompts) : file_(prompts.file_) {}
    EncodedPrompt next();

   private:
    const File& file_;
    int64_t offset_ = 0;
  };

 private:
  File file_;
  int64_t size_ = 0;
  std::string fingerprint_;
};

}  // namespace zerotrain
