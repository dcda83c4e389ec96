#include "runtime/launch/host_script.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/shell.h"
#include "runtime/launch/line_file.h"

namespace zerotrain {
namespace {

// The first five are those that DeepSpeed passes on.
constexpr auto kPassedPrefixes = std::to_array<std::string_view>(
    {"NCCL", "PYTHON", "MLFLOW", "UCX", "MV2", "GLOO_", "TORCH_", "PYTORCH_", "HF_", "HUGGING",
     "TRANSFORMERS_", "WANDB_", "ZEROTRAIN_"});
constexpr auto kPassedNames = std::to_array<std::string_view>(
    {"PATH", "LD_LIBRARY_PATH", "XDG_CACHE_HOME", "AUTO_FREE_GPUS", "FREE_GPU_MEM_MB",
     "SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"});

// The length of the variable's name that `text` starts with, which may be 0.
size_t name_length(std::string_view text) {
  if (text.empty() || std::isdigit(static_cast<unsigned char>(text[0])) != 0) return 0;
  const auto is_in_name = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_';
  };
  return std::ranges::find_if_not(text, is_in_name) - text.begin();
}

bool is_passed_on(std::string_view name) {
  const auto starts_name = [&](std::string_view prefix) { return name.starts_with(prefix); };
  return name_length(name) == name.size() && (std::ranges::count(kPassedNames, name) > 0 ||
                                              std::ranges::any_of(kPassedPrefixes, starts_name));
}

// A value of .deepspeed_env. People write PATH=/opt/bin:$PATH there, so $NAME and ${NAME} stand for
// the host's variables, except in single quotes. All else is text.
std::string shell_word_with_variables(std::string_view value) {
  if (value.size() > 1 && value.front() == value.back() && (value[0] == '\'' || value[0] == '"')) {
    const std::string_view inside = value.substr(1, value.size() - 2);
    if (value[0] == '\'') return shell_word(inside);
    value = inside;
  }
  std::string word;
  for (size_t dollar = 0; (dollar = value.find('$', dollar)) != std::string::npos;) {
    const bool in_braces = value.substr(dollar).starts_with("${");
    const size_t start = dollar + (in_braces ? 2 : 1);
    const size_t end = start + name_length(value.substr(start));
    if (end == start || (in_braces && !value.substr(end).starts_with('}'))) {
      ++dollar;
      continue;
    }
    word += formatted("{}\"${}\"", shell_word(value.substr(0, dollar)),
                      value.substr(start, end - start));
    value.remove_prefix(end + (in_braces ? 1 : 0));
    dollar = 0;
  }
  return word + shell_word(value);
}

std::string export_line(std::string_view name, const std::string& word) {
  return formatted("export {}={}\n", name, word);
}

std::string exports_in(const Path& file, Log& log) {
  std::string exports;
  std::vector<std::string> names;
  for (const Line& line : read_lines(file)) {
    const std::string text = line.text.substr(line.text.starts_with("export ") ? 7 : 0);
    const size_t equals = name_length(text);
    // The message leaves out the line, which may hold a secret.
    if (equals == 0 || text[equals] != '=')
      throw InputError("{} must have the form NAME=value, without spaces around =", line.place);
    names.push_back(text.substr(0, equals));
    exports += export_line(names.back(), shell_word_with_variables(text.substr(equals + 1)));
  }
  if (!names.empty()) log.note(formatted("{} sets {} on the hosts", file.string(), join(names)));
  return exports;
}

// The current folder's file comes last, and so overrides the home folder's.
std::vector<Path> environment_files() {
  const std::optional<std::string> chosen = environment("DS_ENV_FILE");
  std::vector<Path> files;
  for (const Path& folder : {Path(environment("HOME").value_or(".")), Path(".")}) {
    const Path file = folder / chosen.value_or(".deepspeed_env");
    std::error_code unreadable;
    if (is_regular_file(file, unreadable) && (files.empty() || !equivalent(files.front(), file)))
      files.push_back(file);
  }
  if (chosen && files.empty())
    throw InputError("DS_ENV_FILE is {}, and there is no such file. Correct it, or unset it",
                     *chosen);
  return files;
}

}  // namespace

HostScript::HostScript(const Path& program, const std::vector<std::string>& arguments, Log& log) {
  for (const auto& [name, value] : all_variables()) {
    if (is_passed_on(name)) exports_ += export_line(name, shell_word(value));
  }
  for (const Path& file : environment_files()) exports_ += exports_in(file, log);
  command_ = formatted("cd {0} || exit {1}\ntest -x {2} || exit {3}\nexec {2}",
                       shell_word(std::filesystem::current_path().string()), kNoFolder,
                       shell_word(program.string()), kNoProgram);
  for (size_t i = 1; i < arguments.size(); ++i) command_ += " " + shell_word(arguments[i]);
}

// With the braces, a script that arrives only in part does nothing.
std::string HostScript::text(const Variables& own) const {
  std::string exports = exports_;
  for (const auto& [name, value] : own) exports += export_line(name, shell_word(value));
  return formatted("{{\n{}{}\n}}\n", exports, command_);
}

}  // namespace zerotrain
