#include "data/readers/splits.h"

#include <algorithm>
#include <set>

#include "core/regex.h"
#include "data/readers/dataset_card.h"
#include "data/readers/input_file.h"

namespace zerotrain {
namespace {

using Names = std::vector<std::string>;

constexpr const char* kTrainingWords = "train|training";
constexpr const char* kValidationWords = "validation|valid|dev|val";
constexpr const char* kTestWords = "test|testing|eval|evaluation";

// Matches all of a name, which need not be UTF-8: any byte that is not ASCII counts as a letter.
class NamePattern {
 public:
  explicit NamePattern(std::string_view pattern) : regex_(formatted(R"((?s:{})\z)", pattern), "") {}

  bool operator()(std::string name) const {
    std::ranges::replace_if(name, [](char byte) { return (byte & 0x80) != 0; }, 'q');
    return regex_.matches_start_of(name);
  }

 private:
  Regex regex_;
};

// Matches a path component that contains one of the words. A partition's value may be any text,
// such as a system prompt, so it must equal the word unless its column is named for splits.
NamePattern part_with(std::string_view words) {
  return NamePattern(formatted(
      R"((?i)(\w*(split|set|fold)\w*=)?([^=]*[^a-z=])?({0})(set|data|split)?([^a-z=][^=]*)?|.*=({0}))",
      words));
}

bool is_plainly_for_training(const std::string& file) {
  static const NamePattern kTraining = part_with(kTrainingWords);
  return std::ranges::any_of(split(file, '/'), std::cref(kTraining));
}

// Names the file's group of formats. Only formats of one group can make a split together.
std::string kind_of_file(const std::string& file) {
  static const std::map<std::string, std::string> kKinds = {
      {".json", "JSON"},       {".jsonl", "JSON"},  {".ndjson", "JSON"},   {".csv", "CSV"},
      {".tsv", "CSV"},         {".arrow", "Arrow"}, {".feather", "Arrow"}, {".ipc", "Arrow"},
      {".parquet", "Parquet"}, {".txt", "text"},    {".md", "text"},       {".bin", "bin"},
      {".npy", "npy"}};
  const auto kind = kKinds.find(extension_of(file));
  return kind != kKinds.end() ? kind->second : "";
}

// Drops hidden files, and the metadata that `datasets` and Spark write beside the data.
Names visible_files(Names files) {
  static const NamePattern kUnseen(
      R"((.*/)?(\..*|README\.md|dataset_(infos?|dict)\.json|_SUCCESS|_(common_)?metadata))");
  const std::set<std::string> all(files.begin(), files.end());
  std::erase_if(files, [&](const Path& file) {
    return kUnseen(file) || (file.filename() == "state.json" &&
                             all.contains(file.parent_path() / "dataset_info.json"));
  });
  std::ranges::sort(files);
  return files;
}

// Markdown counts as data only among text files. Beside records it is taken for documentation.
Names data_among(Names files) {
  static const NamePattern kNoData(
      R"((.*/)?(__[^/]*/.*|config\.json|(?i)(readme|licen[cs]e)\.(md|txt)))");
  std::erase_if(files,
                [](const std::string& file) { return !has_data_extension(file) || kNoData(file); });
  if (std::ranges::any_of(files, [](const auto& file) { return kind_of_file(file) != "text"; }))
    std::erase_if(files, [](const std::string& file) { return extension_of(file) == ".md"; });
  return files;
}

// Returns no splits if no name indicates one. `listing` has all files, and `files` lie in `folder`.
SplitFiles splits_by_name(const Names& files, const std::string& folder, const Names& listing) {
  SplitFiles splits;
  const auto add_if = [&](const std::string& split, const NamePattern& matches) {
    for (const std::string& file : files) {
      if (matches(file.substr(folder.size()))) splits[split].push_back(file);
    }
  };
  // A DatasetDict is saved with a folder for each split.
  const std::set<std::string> all(listing.begin(), listing.end());
  for (const Path file : files) {
    if (file.has_parent_path() && kind_of_file(file) == "Arrow" &&
        all.contains(file.parent_path().parent_path() / "dataset_dict.json"))
      splits[file.parent_path().filename()].push_back(file);
  }
  if (!splits.empty()) return splits;

  static const NamePattern kShard(R"(data/\w+(\.\w+)*-\d{5}-of-\d{5}[^/]*)");
  for (const std::string& file : files) {
    if (const std::string name = file.substr(folder.size()); kShard(name))
      splits[name.substr(5, name.find('-') - 5)].push_back(file);
  }
  // The names of folders take precedence over the names of files.
  for (const char* rest : {R"(([-._ \d].*)?/.*)", R"([-._ \d][^/]*)"}) {
    if (!splits.empty()) break;
    for (const auto& [split, words] : {std::pair("train", kTrainingWords),
                                       {"validation", kValidationWords},
                                       {"test", kTestWords}})
      add_if(split, NamePattern(formatted(R"((.*[-._ \d/])?({}){})", words, rest)));
  }
  return splits;
}

Names without(Names files, const Names& others) {
  const std::set<std::string> known(others.begin(), others.end());
  std::erase_if(files, [&](const std::string& file) { return known.contains(file); });
  return files;
}

// One config's files, and the choice of a split among them.
class SplitChooser {
 public:
  SplitChooser(const DatasetListing& dataset, Names choices, Use use)
      : dataset_(dataset),
        use_(use),
        visible_(visible_files(dataset.files)),
        config_(dataset.name, dataset.card, choices) {
    if (!choices.empty()) named_split_ = choices.front();
    data_ = visible_;
    std::erase_if(data_, [&](const auto& file) { return !file.starts_with(config_.folder()); });
    data_ = data_among(std::move(data_));
    splits_ = config_.lists_files() ? config_.splits_among(data_)
                                    : splits_by_name(data_, config_.folder(), dataset.files);
    is_unsplit_ = splits_.empty() && !config_.lists_files();
    if (is_unsplit_) splits_["train"] = data_;
    std::erase_if(splits_, [](const auto& entry) { return entry.second.empty(); });
    for (const auto& [split, files] : splits_)
      placed_.insert(placed_.end(), files.begin(), files.end());
  }

  Names choose(Log& log) const {
    const std::string split = wanted_split();
    config_.check_files_exist(split, dataset_.files);
    const Names& files = splits_.at(split);
    if (!named_split_ || is_plainly_for_training(split)) refuse_a_mix_of_splits(split);
    if (const Names unplaced = without(data_, placed_);
        dataset_.is_local && !config_.lists_files() && !named_split_ && !unplaced.empty()) {
      throw InputError(
          "only some of the files in {0} are named for one split, such as train or test, and not "
          "{1}. Give {0}:{2} to read that split alone. {3}",
          dataset_.name, first_few(unplaced), split, remedy());
    }
    Names taken = of_one_kind(files);
    const Names elsewhere = without(config_.has_others() ? data_among(visible_) : placed_, files);
    if (!elsewhere.empty()) {
      log.note(formatted("reading the split {} of {}, and not {}", split, dataset_.name,
                         first_few(elsewhere)));
    }
    if (const Names strays = without(without(visible_, taken), elsewhere); !strays.empty()) {
      log.warning(
          formatted("{} has files that are in no split or in another format, and are not read: {}",
                    dataset_.name, first_few(strays, 50)));
    }
    return taken;
  }

 private:
  const char* remedy() const {
    return dataset_.is_local ? "Name the files or the folders to read, or give a glob in quotes"
                             : "Download the dataset, and name the files to read";
  }

  std::string wanted_split() const {
    if (splits_.empty()) {
      throw InputError("{} has no JSON, Parquet, Arrow, CSV, text or token files{}{}",
                       dataset_.name, config_.lists_files() ? " that its dataset card names" : "",
                       visible_.empty() ? "" : ", but only " + first_few(visible_));
    }
    const Names wanted = named_split_             ? Names{*named_split_}
                         : use_ == Use::kTraining ? Names{"train"}
                                                  : Names{"validation", "test"};
    for (const std::string& split : wanted) {
      if (splits_.contains(split)) return split;
    }
    // A local folder's only split is used, unless it is named for the other use.
    const std::string& first = splits_.begin()->first;
    if (dataset_.is_local && !named_split_ && splits_.size() == 1 &&
        (is_unsplit_ ||
         !(use_ == Use::kTraining ? is_plainly_held_out(first) : is_plainly_for_training(first))))
      return first;
    Names known;
    for (const auto& [split, files] : splits_) known.push_back(split);
    throw InputError(
        "{0} has no split {1}, but {2}. Name one, as in {0}{3}:SPLIT{4}", dataset_.name,
        alternatives(wanted), join(known), config_.has_others() ? ":CONFIG" : "",
        use_ == Use::kHeldOut ? "; or hold out a fraction of --data with --eval-split" : "");
  }

  void refuse_a_mix_of_splits(const std::string& split) const {
    static const NamePattern kShard(R"(train\w*-\d{5}-of-\d{5}.*)");
    const bool trains = use_ == Use::kTraining || named_split_;
    std::set<std::string> of_other_use;
    for (const char* other : {"train", "validation", "test"}) {
      if (splits_.contains(other) && other != split && (trains || other == std::string("train")))
        of_other_use.insert(splits_.at(other).begin(), splits_.at(other).end());
    }
    const bool card_vouches = is_plainly_held_out(join(config_.patterns_of(split), "/"));
    Names misplaced;
    std::set<std::string> shard_names;
    for (const std::string& file : splits_.at(split)) {
      const std::string name = file.substr(config_.folder().size());
      if (of_other_use.contains(file) || (trains ? !card_vouches && is_plainly_held_out(name)
                                                 : is_unsplit_ && is_plainly_for_training(name)))
        misplaced.push_back(file);
      if (kShard(name)) shard_names.insert(name.substr(0, name.find('-')));
    }
    if (!misplaced.empty()) {
      throw InputError("the {1} split of {0} would include {2}, which by its name is {3}. {4}",
                       dataset_.name, trains ? "training" : "evaluation", first_few(misplaced),
                       trains ? "held out" : "for training", remedy());
    }
    if (dataset_.is_local && !config_.lists_files() && shard_names.size() > 1)
      throw InputError("{} has the shards of several splits: {}. {}", dataset_.name,
                       join(shard_names), remedy());
  }

  // Keeps the files of the commonest format. Parquet wins a tie.
  Names of_one_kind(Names files) const {
    std::map<std::string, int64_t> counts;
    for (const std::string& file : files) ++counts[kind_of_file(file)];
    const std::string usual =
        std::ranges::max_element(counts, {}, [](const auto& entry) {
          const std::string& kind = entry.first;
          return std::tuple(entry.second, kind == "Parquet", kind == "Arrow", kind == "JSON");
        })->first;
    const auto others = std::ranges::stable_partition(
        files, [&](const std::string& file) { return kind_of_file(file) == usual; });
    if (dataset_.is_local && !others.empty()) {
      throw InputError("{} has files of several kinds, such as {} and {}. {}", dataset_.name,
                       files.front(), others.front(), remedy());
    }
    files.erase(others.begin(), others.end());
    return files;
  }

  const DatasetListing& dataset_;
  Use use_;
  Names visible_;
  DatasetConfig config_;
  std::optional<std::string> named_split_;
  Names data_;  // the data files in the config's folder
  SplitFiles splits_;
  bool is_unsplit_ = false;  // no name indicates a split, so every file is in "train"
  Names placed_;             // the files that belong to any split
};

}  // namespace

bool has_data_extension(const std::string& file) { return !kind_of_file(file).empty(); }

bool is_plainly_held_out(const std::string& file) {
  static const NamePattern kHeldOut =
      part_with(formatted("{}|{}|h[eo]ld[-_ ]?out", kValidationWords, kTestWords));
  static const NamePattern kTitleOfAText(R"(.+ .+ .+\.(txt|md))");
  bool is_held_out = false;
  for (const std::string& part : split(file, '/')) {
    if (kTitleOfAText(part)) continue;
    const bool trains = is_plainly_for_training(part);
    if (kHeldOut(part) && !trains) return true;
    // In train_test_split/train.csv the later part decides.
    if (trains) is_held_out = kHeldOut(part);
  }
  return is_held_out;
}

Names files_of_dataset(const DatasetListing& dataset, Names choices, Use use, Log& log) {
  return reading_json("the dataset card of " + dataset.name,
                      [&] { return SplitChooser(dataset, std::move(choices), use).choose(log); });
}

std::string first_few(const Names& names, size_t most) {
  if (names.size() <= most) return join(names);
  return formatted("{} and {} more", join(std::span(names).first(most)), names.size() - most);
}

}  // namespace zerotrain
