#include "data/readers/finding.h"

#include <fnmatch.h>
#include <glob.h>

#include <set>

#include "core/regex.h"
#include "data/readers/input_file.h"

namespace zerotrain {
namespace {

using Names = std::vector<std::string>;
using Splits = std::map<std::string, Names>;

// "**" stands for any number of folders, and within a name for any text.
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

// Any byte that is not ASCII counts as a letter.
bool name_matches(std::string name, std::string_view pattern) {
  std::ranges::replace_if(name, [](char byte) { return (byte & 0x80) != 0; }, 'q');
  return is_ascii_match(name, pattern);
}

bool is_data(const std::string& name) {
  return is_ascii_match(extension_of(name),
                        R"(\.(jsonl?|ndjson|parquet|arrow|feather|[ct]sv|txt|bin|npy))") &&
         !name_matches(lowercase(name),
                       R"((.*/)?(\.|__|(readme|license|dataset_(infos?|dict)|state|config)\.).*)");
}

// Without what is hidden.
Names files_below(const Path& folder) {
  Names names;
  for (std::filesystem::recursive_directory_iterator entry(folder), end; entry != end; ++entry) {
    if (entry->path().filename().string().starts_with('.')) {
      entry.disable_recursion_pending();
    } else if (!entry->is_directory()) {
      names.push_back(entry->path().lexically_relative(folder));
    }
  }
  std::ranges::sort(names);
  return names;
}

// By the words in their names. Without any, all are for training.
Splits splits_by_name(const Names& files) {
  Splits splits;
  for (const std::string& file : files) {
    if (name_matches(file, R"(data/\w+-\d{5}-of-\d{5}.*)"))
      splits[file.substr(5, file.find('-') - 5)].push_back(file);
  }
  if (!splits.empty()) return splits;
  // Folders count before files.
  for (const char* rest : {R"(([-._ \d].*)?/.*)", R"([-._ \d][^/]*)"}) {
    for (const auto& [split, words] : {std::pair("train", "train|training"),
                                       {"validation", "validation|valid|dev|val"},
                                       {"test", "test|testing|eval|evaluation"}}) {
      const std::string pattern = formatted(R"((.*[-._ \d/])?({}){})", words, rest);
      for (const std::string& file : files) {
        if (name_matches(file, pattern)) splits[split].push_back(file);
      }
    }
    if (!splits.empty()) return splits;
  }
  return {{"train", files}};
}

Names files_of_split(const std::string& dataset, const Splits& splits, const Names& wanted,
                     std::string_view remedy) {
  for (const std::string& split : wanted) {
    if (splits.contains(split) && !splits.at(split).empty()) return splits.at(split);
  }
  Names known;
  for (const auto& [split, files] : splits) {
    if (!files.empty()) known.push_back(split);
  }
  if (known.empty())
    throw InputError("{} has no JSON, Parquet, Arrow, CSV, text or token files", dataset);
  throw InputError("{} has no split {}, but {}. {}", dataset, alternatives(wanted), join(known),
                   remedy);
}

Names usual_splits(Use use) {
  return use == Use::kTraining ? Names{"train"} : Names{"validation", "test"};
}

// `save_to_disk` lists its own files, beside which caches may lie.
Names without_caches(const Path& folder, Names files) {
  std::erase_if(files, [&](const std::string& file) {
    const Path state = (folder / file).parent_path() / "state.json";
    return exists(state) &&
           read_json_object(state)
                   .value("_data_files", Json())
                   .dump()
                   .find(Json(Path(file).filename().string()).dump()) == std::string::npos;
  });
  return files;
}

std::vector<Path> files_of_folder(const Path& folder, Use use) {
  Names files = files_below(folder);
  std::erase_if(files, std::not_fn(is_data));
  files = without_caches(folder, std::move(files));
  const Splits splits = splits_by_name(files);
  size_t placed = 0;
  for (const auto& [split, own] : splits) placed += own.size();
  const std::string remedy =
      formatted("Name the files, as in '{}'", (folder / "**" / "*.jsonl").string());
  if (placed != files.size())
    throw InputError(
        "only some of the files in {} are named for one split, such as train or test. {}",
        folder.string(), remedy);
  if (splits.size() > 1 || files.empty())
    files = files_of_split(folder, splits, usual_splits(use), remedy);
  std::vector<Path> paths;
  for (const std::string& file : files) {
    if (extension_of(file) != extension_of(files[0]))
      throw InputError("{} has files of several kinds, such as {} and {}. {}", folder.string(),
                       files[0], file, remedy);
    paths.push_back(folder / file);
  }
  return paths;
}

std::vector<Path> matches_of(const std::string& pattern) {
  const size_t stars = pattern.find("**");
  const size_t rest = stars == std::string::npos ? pattern.size() : pattern.rfind('/', stars) + 1;
  glob_t found{};
  const std::unique_ptr<glob_t, decltype(&globfree)> owner(&found, globfree);
  ::glob(rest == 0 ? "./" : pattern.substr(0, rest).c_str(), GLOB_BRACE | GLOB_NOSORT, nullptr,
         &found);
  std::vector<Path> matches;
  for (const Path start : std::span(found.gl_pathv, found.gl_pathc)) {
    if (stars == std::string::npos) matches.push_back(start);
    for (const std::string& file : stars == std::string::npos ? Names() : files_below(start)) {
      if (matches_glob(pattern.substr(rest), file))
        matches.push_back((start / file).lexically_normal());
    }
  }
  if (matches.empty()) throw InputError("no file matches {}", pattern);
  std::ranges::sort(matches);
  return matches;
}

// The one that is chosen, which leaves `choices`; or else the default.
Json config_in(const std::string& dataset, const Json& configs, Names& choices) {
  Names known;
  Json fallback = configs.size() == 1 ? configs[0] : Json();
  for (const Json& config : configs) {
    const std::string& name =
        known.emplace_back(as_typed(config.value("config_name", Json("default"))));
    if (!choices.empty() && choices.front() == name) {
      choices.erase(choices.begin());
      return config;
    }
    if (name == "default" || config.value("default", false)) fallback = config;
  }
  if (fallback.is_null() || choices.size() > 1)
    throw InputError("name one of the configs of {0}, as in {0}:{1}. It has {2}", dataset, known[0],
                     join(known));
  return fallback;
}

// `data_files` is a pattern, a list of them, or a list of splits that each have such a `path`.
Splits splits_of_config(const Json& config, Names listing) {
  const Path folder = config.value("data_dir", "");
  const auto matching = [&](const Json& patterns) {
    Names files;
    for (const Json& pattern : patterns) {
      std::ranges::copy_if(
          listing, std::back_inserter(files),
          std::bind_front(matches_glob,
                          (folder / pattern.get<std::string>()).lexically_normal().string()));
    }
    return files;
  };
  const Json given = config.value("data_files", Json());
  if (given.is_null()) {
    listing = matching("**");
    std::map<std::string, int64_t> counts;
    for (const std::string& file : listing) ++counts[extension_of(file)];
    const auto usual = std::ranges::max_element(counts, {}, [](const auto& entry) {
      return std::pair(entry.second, entry.first == ".parquet");
    });
    std::erase_if(listing,
                  [&](const std::string& file) { return extension_of(file) != usual->first; });
    return splits_by_name(listing);
  }
  Splits splits;
  for (const auto& [key, entry] : given.items()) {
    const std::string split = entry.is_object()   ? as_typed(entry.at("split"))
                              : given.is_object() ? key
                                                  : "train";
    std::ranges::move(matching(entry.is_object() ? entry.at("path") : entry),
                      std::back_inserter(splits[split]));
  }
  return splits;
}

}  // namespace

std::vector<Path> find_data_files(const Names& names, Use use) {
  std::vector<Path> files;
  std::error_code ignored;
  for (const std::string& name : names) {
    const bool is_glob =
        !exists(Path(name), ignored) && name.find_first_of("*?[{") != std::string::npos;
    for (const Path& match : is_glob ? matches_of(name) : std::vector<Path>{name}) {
      std::ranges::move(
          is_directory(match, ignored) ? files_of_folder(match, use) : std::vector{match},
          std::back_inserter(files));
    }
  }
  return files;
}

bool is_hub_dataset(const std::string& name) {
  std::error_code ignored;
  return is_ascii_match(name, R"([A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*(:[^:]+){0,2})") &&
         !is_data(name) && !exists(Path(name.substr(0, name.find('/'))), ignored);
}

Names files_of_dataset(const std::string& name, const Names& listing, const Json& card,
                       Names choices, Use use) {
  Names files;
  std::ranges::copy_if(listing, std::back_inserter(files), is_data);
  std::ranges::sort(files);
  return reading_json("the card of " + name, [&] {
    const Json listed = card.is_object() ? card.value("configs", Json()) : Json();
    const Json config =
        config_in(name, listed.empty() ? Json::array({Json::object()}) : listed, choices);
    return files_of_split(name, splits_of_config(config, files),
                          choices.empty() ? usual_splits(use) : choices,
                          formatted("Name one, as in {}:SPLIT", name));
  });
}

}  // namespace zerotrain
