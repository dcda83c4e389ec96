#include "runtime/answering/answer_file.h"

namespace zerotrain {
namespace {

constexpr std::array<std::string_view, 4> kOwnFields = {"completion", "completion_ids", "logprobs",
                                                        "ended"};

// Names what differs between two jobs.
std::string differences(const Json& earlier, const Json& now) {
  std::vector<std::string> names;
  for (const auto& [name, value] : now.items()) {
    if (!earlier.is_object() || earlier.value(name, Json()) != value) names.push_back(name);
  }
  return join(names);
}

}  // namespace

AnswerFile::AnswerFile(Options options, const Inputs& inputs, Log& log)
    : options_(std::move(options)), log_(log), mark_path_(options_.path.string() + ".unfinished") {
  const Path& path = options_.path;
  if (exists(path) && !is_regular_file(path)) {
    throw InputError(
        "--output {} is not a plain file. Name a file for the answers, such as answers.jsonl",
        path.string());
  }
  inputs.refuse_to_replace(path, "Choose another --output");
  if (exists(mark_path_)) {
    if (!mark_.emplace(File::open_for_writing(mark_path_)).try_lock())
      throw InputError("another job is writing {}. Wait for it, or choose another --output",
                       path.string());
  }
  if (!exists(path) || options_.overwrite) return;
  if (!mark_)
    throw InputError("{} exists already. Add --overwrite to replace it, or choose another --output",
                     path.string());
  const Json earlier = Json::parse(read_text_file(mark_path_), nullptr, /*allow_exceptions=*/false);
  if (earlier != options_.identity) {
    throw InputError(
        "{} has the answers of an interrupted job that differs in {}. Repeat that job's command to "
        "finish it, or add --overwrite to start over",
        path.string(), differences(earlier, options_.identity));
  }
  find_where_it_stopped();
  log.note(formatted("{} has the answers to {}; going on from there", path.string(),
                     counted(prompts_done_, "prompt")));
}

// A kill may cut a line short, and a power cut may leave zeros in place of the last lines.
void AnswerFile::find_where_it_stopped() {
  const File file = File::open_for_reading(options_.path);
  int64_t lines = 0;
  int64_t offset = 0;
  bool is_intact = true;
  file.for_each_chunk({0, file.size()}, [&](std::string_view chunk) {
    for (const char letter : chunk) {
      ++offset;
      is_intact = is_intact && letter != '\0';
      if (is_intact && letter == '\n' && ++lines % options_.answers_of_a_prompt == 0)
        bytes_ = offset;
    }
  });
  prompts_done_ = lines / options_.answers_of_a_prompt;
}

// Earlier answers go before the mark comes, so that it never stands beside another job's.
void AnswerFile::begin() {
  if (options_.path.has_parent_path()) create_directories(options_.path.parent_path());
  if (exists(options_.path)) {
    break_hard_links(options_.path);
    file_.emplace(File::open_for_writing(options_.path)).resize(bytes_);
  }
  if (!mark_ && !mark_.emplace(File::open_for_writing(mark_path_)).try_lock())
    throw InputError("another job is writing {}", options_.path.string());
  const std::string identity = indented(options_.identity);
  mark_->write_at(0, identity.data(), std::ssize(identity));
  mark_->resize(std::ssize(identity));
  mark_->sync();
  if (!file_) file_ = File::open_for_writing(options_.path);
}

std::string AnswerFile::name_for(const std::string& column, const ColumnTexts& columns) {
  if (std::ranges::count(kOwnFields, column) == 0) return column;
  std::string name = column;
  while (std::ranges::count(columns, name, &ColumnTexts::value_type::first) > 0)
    name.insert(0, "original_");
  if (renamed_.insert(name).second)
    log_.note(formatted("the records' own \"{}\" is kept as \"{}\"", column, name));
  return name;
}

void AnswerFile::add(const ColumnTexts& columns, const std::vector<GeneratedAnswer>& answers) {
  if (!file_) begin();
  std::string own;
  for (const auto& [column, text] : columns)
    own += formatted("{}: {}, ", indented(name_for(column, columns)), text);
  std::string lines;
  for (const GeneratedAnswer& answer : answers) {
    lines +=
        formatted(R"({{{}"completion": {}, "completion_ids": [{}], "logprobs": [{}], "ended": {}}})"
                  "\n",
                  own, options_.has_texts ? indented(answer.text) : "null", join(answer.ids),
                  join(answer.logprobs), answer.ended);
  }
  file_->write_at(bytes_, lines.data(), std::ssize(lines));
  bytes_ += std::ssize(lines);
}

void AnswerFile::finish() {
  if (!file_) begin();
  file_->sync();
  std::filesystem::remove(mark_path_);
}

}  // namespace zerotrain
