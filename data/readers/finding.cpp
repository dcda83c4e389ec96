#include "data/readers/finding.h"

#include <glob.h>

#include <algorithm>
#include <set>

#include "core/regex.h"
#include "data/readers/dataset_card.h"

namespace zerotrain {
namespace {

using Names = std::vector<std::string>;

// Follows symbolic links, except those that lead back to a folder in `above` or to its ancestors.
void add_files_below(const Path& folder, const std::string& prefix, Names above, Names& names) {
  std::error_code error;
  const std::string real = canonical(folder, error) / "";
  if (std::ranges::any_of(above, [&](const std::string& own) { return own.starts_with(real); }))
    return;
  above.push_back(real);
  const std::filesystem::directory_iterator entries(folder, error);
  if (error) throw InputError("cannot read {}: {}", folder.string(), error.message());
  for (const auto& entry : entries) {
    const std::string name = entry.path().filename();
    if (name.starts_with('.')) continue;
    if (entry.is_directory(error)) {
      add_files_below(entry.path(), prefix + name + '/', above, names);
    } else {
      names.push_back(prefix + name);
    }
  }
}

// Lists the files under a folder, sorted, without hidden files and folders.
Names files_below(const Path& folder) {
  Names names;
  add_files_below(folder, "", {}, names);
  std::ranges::sort(names);
  return names;
}

// A link such as latest -> v2 shows a folder's files a second time.
std::vector<Path> without_second_names(std::vector<Path> files) {
  std::map<Path, Path> name_of_folder;
  std::erase_if(files, [&](const Path& file) {
    const Path folder = absolute(file).parent_path();
    return name_of_folder.try_emplace(weakly_canonical(folder), folder).first->second != folder;
  });
  return files;
}

// `save_to_disk` lists its shards in state.json. Caches and older shards may lie beside them.
Names without_unlisted_shards(const Path& folder, Names files, Log& log) {
  std::set<Path> saved_folders;
  std::set<Path> shards;
  for (const Path file : files) {
    if (file.filename() != "state.json" ||
        !exists(folder / file.parent_path() / "dataset_info.json"))
      continue;
    saved_folders.insert(file.parent_path());
    reading_json(folder / file, [&] {
      const Json state = read_json_object(folder / file);
      for (const Json& entry : state.at("_data_files")) {
        const Path shard = file.parent_path() / entry.at("filename").get<std::string>();
        if (!exists(folder / shard))
          throw InputError("{} lists {}, which is missing. Copy or save the dataset again",
                           (folder / file).string(), shard.filename().string());
        shards.insert(shard);
      }
    });
  }
  const auto unlisted = std::ranges::stable_partition(files, [&](const Path& file) {
    return !saved_folders.contains(file.parent_path()) || shards.contains(file) ||
           !has_data_extension(file) || file.filename() == "state.json" ||
           file.filename() == "dataset_info.json";
  });
  if (!unlisted.empty()) {
    log.note(formatted("not reading {} in {}, which state.json does not list",
                       first_few({unlisted.begin(), unlisted.end()}), folder.string()));
  }
  files.erase(unlisted.begin(), unlisted.end());
  return files;
}

std::vector<Path> files_of_folder(const Path& folder, const Names& choices, Use use, Log& log) {
  const DatasetListing listing{folder, without_unlisted_shards(folder, files_below(folder), log),
                               read_dataset_card(folder), /*is_local=*/true};
  std::vector<Path> paths;
  for (const std::string& file : files_of_dataset(listing, choices, use, log))
    paths.push_back(folder / file);
  return without_second_names(std::move(paths));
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
  return stars == std::string::npos ? matches : without_second_names(std::move(matches));
}

// The files that a glob matches are all read, since a glob is how a user overrules the rules for
// folders. Held-out names get only a warning.
void warn_of_held_out_matches(const std::string& pattern, const std::vector<Path>& matches,
                              Log& log) {
  const size_t fixed = pattern.rfind('/', pattern.find_first_of("*?[{")) + 1;
  if (is_plainly_held_out(pattern.substr(fixed))) return;
  const Path start = absolute(Path(pattern.substr(0, fixed)) / ".").lexically_normal();
  Names held_out;
  for (const Path& match : matches) {
    if (is_plainly_held_out(absolute(match).lexically_normal().lexically_relative(start)))
      held_out.push_back(match);
  }
  if (!held_out.empty())
    log.warning(formatted("{} also matches {}, which by its name is held out, and is trained on",
                          pattern, first_few(held_out)));
}

}  // namespace

std::vector<Path> find_data_files(const std::string& name, Use use, Log& log) {
  std::error_code ignored;
  std::string folder = name;
  Names choices;
  while (!exists(Path(folder), ignored) && choices.size() < 2 &&
         folder.find(':') != std::string::npos) {
    choices.insert(choices.begin(), folder.substr(folder.rfind(':') + 1));
    folder.erase(folder.rfind(':'));
  }
  if (is_directory(Path(folder), ignored)) return files_of_folder(folder, choices, use, log);
  if (exists(Path(name), ignored) || name.find_first_of("*?[{") == std::string::npos) return {name};

  const std::vector<Path> matches = matches_of(name);
  if (use == Use::kTraining) warn_of_held_out_matches(name, matches, log);
  std::vector<Path> files;
  for (const Path& match : matches) {
    std::ranges::move(
        is_directory(match, ignored) ? files_of_folder(match, {}, use, log) : std::vector{match},
        std::back_inserter(files));
  }
  return files;
}

std::vector<Path> find_data_files(const Names& names, Use use) {
  Log silent;
  std::vector<Path> files;
  for (const std::string& name : names)
    std::ranges::move(find_data_files(name, use, silent), std::back_inserter(files));
  return files;
}

bool is_hub_dataset(const std::string& name) {
  std::error_code ignored;
  return is_ascii_match(name, R"([A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*(:[^:]+){0,2})") &&
         !has_data_extension(name) && !exists(Path(name.substr(0, name.find('/'))), ignored);
}

}  // namespace zerotrain
