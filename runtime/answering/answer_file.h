// The JSON Lines file of `generate --output`. Until its last answer is written, a small file beside
// it says which job it belongs to, so that the same command can go on where it was interrupted.
#pragma once

#include "core/inputs.h"
#include "data/encoding/prompts.h"
#include "generation/generator.h"

namespace zerotrain {

class AnswerFile {
 public:
  struct Options {
    Path path;
    bool overwrite = false;
    Json identity;  // as PromptJob gives it
    int64_t answers_of_a_prompt = 1;
    bool has_texts = true;
  };

  // Throws InputError if the file may not be written. It changes nothing until the first `add`.
  AnswerFile(Options options, const Inputs& inputs, Log& log);

  // How many prompts an interrupted job has answered.
  int64_t prompts_done() const { return prompts_done_; }

  void add(const ColumnTexts& columns, const std::vector<GeneratedAnswer>& answers);
  void finish();

 private:
  void find_where_it_stopped();
  void begin();
  std::string name_for(const std::string& column, const ColumnTexts& columns);

  Options options_;
  Log& log_;
  Path mark_path_;
  std::optional<File> mark_;  // locked
  std::optional<File> file_;
  int64_t prompts_done_ = 0;
  int64_t bytes_ = 0;
  std::set<std::string> renamed_;
};

}  // namespace zerotrain
