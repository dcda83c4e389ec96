#include "checkpoint/export/model_folder.h"

#include <ranges>
#include <set>

#include "checkpoint/pretrained/adapter.h"
#include "checkpoint/pretrained/weight_files.h"
#include "core/regex.h"

namespace zerotrain {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kRemedy = "choose another folder";

// A link may lead to a folder that is still to be made.
Path resolved(const Path& name) {
  Path path = weakly_canonical(absolute(name));
  if (!path.has_filename()) path = path.parent_path();
  return is_symlink(path) ? resolved(path.parent_path() / read_symlink(path)) : path;
}

std::vector<std::string> weights_in(const Path& folder) {
  constexpr const char* kWeights = R"((adapter_model|model(-\d{5}-of-\d{5})?)\.safetensors)";
  std::vector<std::string> names;
  std::error_code missing;
  for (const auto& entry : fs::directory_iterator(folder, missing)) {
    const std::string name = entry.path().filename();
    if (is_ascii_match(name, kWeights)) names.push_back(name);
  }
  return names;
}

// zerotrain writes no links, so a link is always the user's.
bool is_plain_file(const Path& folder, const Path& name) {
  return is_regular_file(symlink_status(folder / name)) &&
         (!name.has_parent_path() || !is_symlink(folder / name.parent_path()));
}

// The names of all files that zerotrain might write beside the weights, including the Python files
// in `listed`.
std::vector<std::string> names_beside_weights(const std::vector<std::string>& listed) {
  std::set<std::string> code;
  std::ranges::copy_if(listed, std::inserter(code, code.end()),
                       [](const std::string& name) { return is_ascii_match(name, R"(\w+\.py)"); });
  std::vector<std::string> names(code.begin(), code.end());
  names.emplace_back(kSafetensorsIndex);
  std::ranges::remove_copy(companion_file_names(), std::back_inserter(names), kModelConfig);
  names.insert(names.end(), {kAdapterBase, kAdapterConfig, kModelConfig});
  return names;
}

// The files that were written beside these weights, or nothing if zerotrain did not write them.
std::optional<std::vector<std::string>> written_beside(const Path& weights) {
  try {
    SafetensorsHeader header = read_safetensors_header(File::open_for_reading(weights));
    if (!header.metadata.contains(kWrittenBesideKey)) return std::nullopt;
    return split(header.metadata[kWrittenBesideKey], ',');
  } catch (const InputError&) {
    return std::nullopt;
  }
}

}  // namespace

ModelFolder::ModelFolder(const Path& name) : name_(name), path_(resolved(name)) {
  if (exists(path_) && !is_directory(path_))
    throw InputError("{} is a file, and a model needs a folder; move it, or {}", name.string(),
                     kRemedy);
}

std::vector<std::string> ModelFolder::own_files_in(const Path& folder) {
  std::vector<std::string> own;
  std::vector<std::string> listed;
  for (const std::string& name : weights_in(folder)) {
    const auto beside = is_plain_file(folder, name) ? written_beside(folder / name) : std::nullopt;
    if (!beside) continue;
    own.push_back(name);
    listed.insert(listed.end(), beside->begin(), beside->end());
    if (name.starts_with("model-")) listed.emplace_back(kSafetensorsIndex);
  }
  for (const std::string& name : names_beside_weights(listed)) {
    if (std::ranges::count(listed, name) > 0 && is_plain_file(folder, name)) own.push_back(name);
  }
  return own;
}

bool ModelFolder::is_empty() const {
  std::error_code missing;
  return std::ranges::all_of(fs::directory_iterator(path_, missing),
                             [&](const auto& entry) { return entry.path() == staging(); });
}

std::optional<std::string> ModelFolder::history() const {
  const std::vector<std::string> own = own_files();
  if (own.empty() || (own.back() != kModelConfig && own.back() != kAdapterConfig))
    return std::nullopt;
  return read_safetensors_header(File::open_for_reading(path_ / own.front())).metadata[kHistoryKey];
}

fs::file_time_type ModelFolder::written_at() const {
  return last_write_time(path_ / own_files().at(0));
}

void ModelFolder::check_removal(const Inputs& inputs) const {
  for (const std::string& name : own_files()) inputs.refuse_to_replace(name_ / name, kRemedy);
}

// Other weights or another adapter would be loaded in place of ours, or on top of ours. A file that
// would be replaced by the same bytes is not in the way.
void ModelFolder::refuse_foreign(const std::map<std::string, std::string>& files) const {
  std::vector<std::string> in_the_way = weights_in(path_);
  in_the_way.insert(in_the_way.end(), {kSafetensorsIndex, kAdapterConfig});
  for (const auto& [name, contents] : files) {
    if (is_plain_file(path_, name) &&
        read_start_of(path_ / name, std::ssize(contents) + 1) == contents)
      continue;
    const Path folder = Path(name).parent_path();
    const bool usable = folder.empty() || is_directory(symlink_status(path_ / folder));
    in_the_way.push_back(usable ? name : folder.string());
  }
  const std::vector<std::string> own = own_files();
  for (const std::string& name : in_the_way) {
    if (!exists(symlink_status(path_ / name)) || std::ranges::count(own, name) > 0) continue;
    throw InputError(
        "{} holds {}, which is not part of a model that zerotrain wrote; move it, or {}",
        name_.string(), name, kRemedy);
  }
}

void ModelFolder::check_replacement(const ModelDescription& next, const Inputs& inputs) const {
  inputs.refuse_to_write_in(name_, kRemedy);
  check_removal(inputs);
  refuse_foreign(next.files);
}

Path ModelFolder::staging() const { return staging_name(exists(path_) ? path_ / "model" : path_); }

void ModelFolder::remove_own_files() const {
  const std::vector<std::string> own = own_files();
  std::error_code not_empty;
  for (const std::string& name : std::views::reverse(own)) {
    remove(path_ / name);
    if (Path(name).has_parent_path()) remove((path_ / name).parent_path(), not_empty);
  }
}

void ModelFolder::install(const Path& staged) const {
  if (!exists(path_)) return publish(staged, path_);
  const std::vector<std::string> names = own_files_in(staged);
  std::map<std::string, std::string> small_files;
  for (const std::string& name : names) {
    if (!name.ends_with(".safetensors"))
      small_files[name] = File::open_for_reading(staged / name).read_rest();
  }
  refuse_foreign(small_files);
  remove_own_files();
  for (const std::string& name : names) {
    create_directories((path_ / name).parent_path());
    publish(staged / name, path_ / name);
  }
  std::error_code ignored;  // an NFS server keeps files that are still open
  remove_all(staged, ignored);
}

void ModelFolder::remove_model() const {
  if (!holds_own_model()) return;
  remove_own_files();
  std::error_code not_empty;
  if (!is_symlink(name_)) remove(path_, not_empty);
}

}  // namespace zerotrain
