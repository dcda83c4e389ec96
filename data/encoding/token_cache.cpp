#include "data/encoding/token_cache.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <random>

#include "comm/job/progress_log.h"
#include "data/encoding/tokenize.h"
#include "data/readers/input_file.h"
#include "text/companion_files.h"

namespace zerotrain {
namespace {

using namespace std::chrono_literals;
namespace fs = std::filesystem;

// Raise this number when the layout of the cached file changes.
constexpr int kFormat = 8;
// Smaller data is tokenised in a few seconds, so it is not cached.
constexpr int64_t kLeastBytesToKeep = int64_t{16} << 20;
constexpr auto kUnusedLifetime = 24h * 30;

// Returns nothing if the default folder is not writable, and throws if the user's own is not.
std::optional<Path> cache_folder(const Preparation& preparation) {
  const Path folder = preparation.cache_folder();
  std::error_code ignored;
  create_directories(folder, ignored);
  if (::access(folder.c_str(), W_OK | X_OK) == 0 && is_directory(folder)) return folder;
  if (!preparation.cache) return std::nullopt;
  throw InputError("cannot write to --data-cache {}; name another folder", folder.string());
}

// The key changes when any of the files does, and is computed without reading them. There is no key
// if one of the files is a pipe.
std::optional<std::string> cache_key(const Sources& sources, const DataOptions& options) {
  std::vector<Path> files = files_of(sources);
  for (const auto& [name, path] : options.model_files.all()) files.push_back(path);
  Checksum key;
  key.add(formatted("{} {} {} {} {} {} {} {} {} {} {}\n", kFormat, kSampleRules, options.vocabulary,
                    options.seq_len, options.max_length, static_cast<int>(options.too_long),
                    options.eos_id.value_or(-1), options.packing, options.token_dtype.value_or(""),
                    options.template_variables, options.chat_template.value_or("")));
  key.add(Json{options.columns, options.selection.from, options.selection.to, options.pairs,
               options.model_files.new_tokens, options.columns_are_optional,
               options.skips_bad_records, options.cuts_texts, options.train_on,
               options.model_files.eos_token}
              .dump());
  for (const std::vector<Path>& source : sources) key.add(formatted("{}\n", source.size()));
  for (const Path& file : files) {
    struct stat status{};
    if (::stat(file.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
    key.add(formatted("{} {} {} {}.{}\n", absolute(file).string(), status.st_ino, status.st_size,
                      status.st_ctim.tv_sec, status.st_ctim.tv_nsec));
  }
  return key.hex();
}

// Removes the entries that have long been unused, and the partial files of killed jobs. The other
// entries may hold private data, so they are made readable only by their owner.
void tidy(const Path& folder) {
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename();
    const auto age = fs::file_time_type::clock::now() - entry.last_write_time(ignored);
    const bool is_entry = name.ends_with(".zerotrain-tokens");
    if ((is_entry && age > kUnusedLifetime) ||
        (name.ends_with(".zerotrain-partial") && name[0] != '.' && age > 1h)) {
      remove(entry.path(), ignored);
    } else if (is_entry && !entry.is_symlink(ignored)) {
      permissions(entry, fs::perms::owner_read | fs::perms::owner_write, ignored);
    }
  }
}

std::optional<File> usable_entry(const Path& entry, const DataOptions& options, Log& log) {
  try {
    File file = File::open_for_reading(entry);
    if (!Dataset::is_intact(file, log)) {
      log.note(formatted("{} is damaged, so the data is tokenised again", entry.string()));
      return std::nullopt;
    }
    const std::optional<int64_t> clock = Dataset(file).provenance().clock;
    if (clock && *clock != options.clock) return std::nullopt;
    std::error_code ignored;
    last_write_time(entry, fs::file_time_type::clock::now(), ignored);
    return file;
  } catch (const Error&) {  // the entry does not exist, or belongs to another user
    return std::nullopt;
  }
}

File prepare(const Sources& sources, const DataOptions& options, const Preparation& preparation,
             Log& log) {
  const std::optional<Path> cache = cache_folder(preparation);
  const Path folder = cache ? *cache : fs::temp_directory_path();
  if (cache) tidy(*cache);
  const auto write = [&](const File& file) {
    DatasetWriter writer(file, folder);
    try {
      tokenize_files(sources, options, preparation.cores, writer, log);
    } catch (const DiskFull&) {
      throw CapacityError(
          "the disk of {} has too little free space for the tokens, which take up to 8 bytes each. "
          "Free some, or name another folder with --data-cache",
          folder.string());
    }
  };
  // Prompts must pass their check in each run.
  const bool keeps =
      cache && !options.prompts && stored_bytes(files_of(sources)) >= kLeastBytesToKeep;
  const std::optional<std::string> key = keeps ? cache_key(sources, options) : std::nullopt;
  if (!key) {
    File unnamed = File::create_unnamed(folder);
    write(unnamed);
    return unnamed;
  }

  const Path entry = folder / (*key + ".zerotrain-tokens");
  if (std::optional<File> earlier = usable_entry(entry, options, log)) {
    log.note(formatted("using the tokens in {}", entry.string()));
    return std::move(*earlier);
  }
  // Two jobs, or two hosts with one home folder, may both write the entry. The last to finish wins.
  File partial = File::create_private(
      folder / formatted("{}-{:x}.zerotrain-partial", *key, std::random_device()()));
  try {
    write(partial);
    partial.sync();
    publish(partial.path(), entry);
  } catch (const std::exception&) {
    std::error_code ignored;
    remove(partial.path(), ignored);
    throw;
  }
  return partial;
}

// The file is gone if the host's leader rank has died.
File open_leaders_file(const Path& shared) {
  try {
    return File::open_for_reading(shared);
  } catch (const InputError& error) {
    throw PeerError("{}", error.what());
  }
}

void report(const Dataset& dataset, const DataOptions& options, Log& log) {
  const Provenance& provenance = dataset.provenance();
  const std::string all = counted(dataset.total().sequences, "sample");
  for (const std::string& warning : provenance.warnings) log.warning(warning);
  if (const std::optional<std::string> loss = describe_left_out(dataset, options))
    log.warning(*loss);
  if (provenance.equal_pairs > 0) {
    log.warning(formatted(
        "left out {} whose two answers are the same{}", counted(provenance.equal_pairs, "pair"),
        provenance.left_out.tokens > 0 ? ", or become so when truncated to --seq-len" : ""));
  }
  if (provenance.untrained > 0) {
    log.note(
        formatted("{} of {} have no token to train on: a single token, no assistant's turn, or no "
                  "target within --seq-len",
                  provenance.untrained, all));
  }
  if (provenance.closed_chats > 0) {
    log.note(
        formatted("the chat template ends a turn with no special token, so the end-of-text token "
                  "was added to {}",
                  counted(provenance.closed_chats, "chat")));
  }
  if (options.packing) {
    // A sequence that is longer than seq_len fills a sample by itself, and counts as 100% full.
    log.note(formatted(
        "packed {} into {}, {:.0f}% full", all, dataset.size(),
        100.0 *
            static_cast<double>(dataset.most_tokens_if_truncated(dataset.size(), options.seq_len)) /
            static_cast<double>(dataset.size() * options.seq_len)));
  }
}

}  // namespace

std::optional<std::string> describe_left_out(const Dataset& dataset, const DataOptions& options) {
  const auto& [truncated, dropped, tokens, targets] = dataset.provenance().left_out;
  if (tokens == 0) return std::nullopt;
  const std::string all = counted(dataset.total().sequences + dropped, "sample");
  return formatted("{}, which drops {}, {} of them targets. {}",
                   truncated > 0 ? formatted("truncated {} of {} to {} tokens", truncated, all,
                                             options.max_length)
                                 : formatted("left out {} of {}", dropped, all),
                   counted(tokens, "token"), targets,
                   dataset.provenance().describe_longer_than(options.max_length).value());
}

Dataset open_dataset(const std::function<Sources()>& find_files, const std::string& name,
                     const DataOptions& options, const Preparation& preparation, Job& job,
                     Log& log) {
  const int leader = job.neighbours().front();
  std::optional<File> file;
  ProgressLog advancing(log, job);
  if (job.rank() == leader) file = prepare(find_files(), options, preparation, advancing);
  const std::string shared = job.exchange(file ? file->shared_path().string() : "")[leader];
  Dataset dataset = file ? Dataset(*file) : Dataset(open_leaders_file(shared));
  job.barrier();  // the leader must keep the file open until all have it
  if (dataset.size() == 0 && dataset.provenance().left_out.dropped_samples > 0) {
    throw InputError("{} leaves nothing to train on: {}. Raise --seq-len",
                     options.too_long == TooLong::kDrop ? "--too-long drop" : "truncation",
                     dataset.provenance().describe_longer_than(options.max_length).value());
  }
  if (dataset.size() == 0 && dataset.provenance().equal_pairs > 0)
    throw InputError("the two answers of every pair in {} are the same. Check --columns", name);
  if (dataset.provenance().records == 0 && !options.selection.has_all()) {
    throw InputError(
        "--eval-split leaves no record of {} {}. Give another fraction, or more records", name,
        options.selection.from == 0 ? "held out" : "to train on");
  }
  if (options.prompts && dataset.size() == 0) throw InputError("{} has no records", name);
  if (!options.prompts && dataset.total().targets == 0) {
    throw InputError(
        "{} has no token to predict: every sample is shorter than two tokens, or has only "
        "prompts or labels of -100 within its first {} (--seq-len)",
        name, options.max_length);
  }
  report(dataset, options, log);
  return dataset;
}

}  // namespace zerotrain
