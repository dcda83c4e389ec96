#include "data/readers/dataset_card.h"

#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "core/yaml.h"
#include "text/unicode.h"

namespace zerotrain {
namespace {

constexpr const char* kWildcards = "*?[";

// Returns the README from its start to the dashes that close the YAML, so lines keep their numbers.
std::string front_matter(const std::string& readme) {
  const std::string text = replace_all(readme, "\r\n", "\n");
  const size_t start = text.find_first_not_of(" \t\n");
  if (start == std::string::npos || text.compare(start, 4, "---\n") != 0) return "";
  const size_t end = text.find("\n---", start);
  return end == std::string::npos ? "" : text.substr(0, end + 1);
}

Json chosen_config(const std::string& dataset, const Json& configs,
                   std::vector<std::string>& choices) {
  std::vector<std::string> known;
  Json fallback = configs.size() == 1 ? configs.at(0) : Json();
  for (const Json& config : configs) {
    const std::string& name =
        known.emplace_back(as_typed(config.value("config_name", Json("default"))));
    if (!choices.empty() && choices.front() == name) {
      choices.erase(choices.begin());
      return config;
    }
    if (name == "default" || config.value("default", Json()) == true) fallback = config;
  }
  if (fallback.is_null() || choices.size() > 1)
    throw InputError("name one of the configs of {0}, as in {0}:{1}. It has {2}", dataset, known[0],
                     join(known));
  return fallback;
}

// With any of these options, `datasets` would read other records from the same files.
void refuse_loader_options(const std::string& dataset, const Json& config) {
  for (const char* option : {"filters", "columns", "field", "usecols", "names", "column_names",
                             "skiprows", "nrows", "comment", "quoting", "escapechar"}) {
    if (config.value(option, Json()).is_null()) continue;
    throw InputError(
        "the dataset card of {} sets \"{}\", which zerotrain does not apply. Load it with "
        "datasets, and give what to_parquet saves",
        dataset, option);
  }
}

}  // namespace

Json read_dataset_card(const Path& folder) {
  for (const Path& file : {folder / ".huggingface.yaml", folder / "README.md"}) {
    if (!is_regular_file(file)) continue;
    const std::string text = read_text_file(file);
    const Json configs = yaml_section(file.extension() == ".md" ? front_matter(text) : text,
                                      "configs", file.string());
    if (!configs.is_null()) return {{"configs", configs}};
  }
  return nullptr;
}

bool matches_glob(const std::string& pattern, const std::string& name) {
  const size_t stars = pattern.find("**");
  if (stars == std::string::npos)
    return ::fnmatch(pattern.c_str(), name.c_str(), FNM_PATHNAME) == 0;
  const std::string before = pattern.substr(0, stars);
  const std::string after =
      pattern.substr(pattern.substr(stars).starts_with("**/") ? stars + 3 : stars + 1);
  for (std::string folders; std::ssize(folders) <= 2 * std::ranges::count(name, '/');
       folders += "*/") {
    if (matches_glob(formatted("{}{}{}", before, folders, after), name)) return true;
  }
  return false;
}

DatasetConfig::DatasetConfig(const std::string& dataset, const Json& card,
                             std::vector<std::string>& choices)
    : dataset_(dataset) {
  const Json configs = card.is_object() ? card.value("configs", Json()) : Json();
  has_others_ = configs.size() > 1;
  const Json config =
      chosen_config(dataset, configs.empty() ? Json::array({Json::object()}) : configs, choices);
  refuse_loader_options(dataset, config);
  if (const Json folder = config.value("data_dir", Json()); !folder.is_null())
    folder_ = (Path("/") / as_typed(folder) / "").lexically_normal().string().substr(1);

  // `data_files` is a pattern, a list of patterns, or a list of splits that each have a `path`.
  const Json given = config.value("data_files", Json());
  for (const auto& [key, entry] : given.items()) {
    const std::string split = entry.is_object()   ? as_typed(entry.at("split"))
                              : given.is_object() ? key
                                                  : "train";
    for (const Json& pattern : entry.is_object() ? entry.at("path") : entry)
      patterns_[split].push_back(Path(pattern.get<std::string>()).lexically_normal());
  }
}

std::vector<std::string> DatasetConfig::patterns_of(const std::string& split) const {
  return patterns_.contains(split) ? patterns_.at(split) : std::vector<std::string>();
}

SplitFiles DatasetConfig::splits_among(const std::vector<std::string>& sorted_files) const {
  SplitFiles splits;
  for (const auto& [split, patterns] : patterns_) {
    for (const std::string& pattern : patterns) {
      // A card may list thousands of files, so a pattern is tried only on files with its prefix.
      const std::string start = folder_ + pattern.substr(0, pattern.find_first_of(kWildcards));
      for (auto file = std::ranges::lower_bound(sorted_files, start);
           file != sorted_files.end() && file->starts_with(start); ++file) {
        if (matches_glob(pattern, file->substr(folder_.size()))) splits[split].push_back(*file);
      }
    }
  }
  return splits;
}

void DatasetConfig::check_files_exist(const std::string& split,
                                      const std::vector<std::string>& files) const {
  const std::set<std::string> all(files.begin(), files.end());
  for (const std::string& pattern : patterns_of(split)) {
    if (pattern.find_first_of(kWildcards) == std::string::npos && !all.contains(folder_ + pattern))
      throw InputError(
          "the dataset card of {} lists {}{}, which is missing. Copy or download it again",
          dataset_, folder_, pattern);
  }
}

}  // namespace zerotrain
