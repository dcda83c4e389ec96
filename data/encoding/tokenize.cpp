#include "data/encoding/tokenize.h"

#include <algorithm>
#include <deque>
#include <future>
#include <utility>

#include "comm/job/cores.h"
#include "data/encoding/bad_records.h"
#include "data/encoding/length_fitter.h"
#include "data/encoding/record_encoder.h"
#include "data/readers/splits.h"
#include "device/timeline.h"

namespace zerotrain {
namespace {

constexpr size_t kBytesOfATask = size_t{1} << 17;

// Encodes records in several parallel tasks, and passes them to the fitter in their original order.
class Pipeline {
 public:
  Pipeline(const DataOptions& options, const std::vector<int>& cores, LengthFitter& fitter)
      : skips_(options.skips_bad_records), cores_(cores), fitter_(fitter), encoder_(options) {}

  void add(Record record, const Path& file) {
    waiting_bytes_ += sizeof record + record.bytes.size() + std::span(record.ids).size_bytes();
    waiting_.records.emplace_back(std::move(record), EncodedRecord());
    if (waiting_bytes_ >= kBytesOfATask) start_task(file);
  }

  void start_task(const Path& file) {
    waiting_bytes_ = 0;
    waiting_.file = file;
    running_.push_back(
        std::async(std::launch::async, [this, task = std::exchange(waiting_, {})]() mutable {
          bind_to(cores_);
          for (auto& [record, encoded] : task.records) encoded = encode(record, task.file);
          return std::move(task);
        }));
    finish_all_but(cores_.size());
  }

  // An error discards the other tasks, so the first error is the one that is reported.
  void finish_all_but(size_t count) {
    std::deque<std::future<Task>> running = std::exchange(running_, {});
    for (; running.size() > count; running.pop_front()) {
      const Task task = running.front().get();
      for (const auto& [record, encoded] : task.records) hand_on(record, encoded, task.file);
    }
    running_ = std::move(running);
  }

  // Throws InputError that lists the bad records, unless there are none or they are to be skipped.
  void refuse_bad_records() const {
    if (bad_.count() == 0 || skips_) return;
    throw InputError("{}{}", bad_.describe(),
                     has_good_record_ ? "\n  --skip-bad-records leaves such records out" : "");
  }

  // Reports a reader's error. The bad records before it are listed too, since one may be the cause.
  [[noreturn]] void fail(const InputError& error, const Path& file) {
    start_task(file);
    finish_all_but(0);
    refuse_too_many();
    throw InputError("{}{}", bad_.count() > 0 && !skips_ ? bad_.describe() + "\n  " : "",
                     error.what());
  }

  // Call after the last record.
  void finish() {
    refuse_bad_records();
    if (bad_.count() > 0 && !has_good_record_) throw InputError("{}", bad_.describe());
    encoder_.check_columns_were_found();
    Provenance& provenance = fitter_.provenance();
    provenance.skipped_records = bad_.count();
    if (bad_.count() > 0) {
      provenance.warnings.push_back(
          formatted("left out {}:\n  {}", counted(bad_.count(), "bad record"), bad_.describe()));
    }
    if (with_null_argument_ > 0) {
      provenance.warnings.push_back(formatted(
          "{} a tool call with a null argument, which is trained as it is written. If the nulls "
          "are a table's padding, as Dataset.to_json writes it, save the table as Parquet",
          counted(with_null_argument_, "record") + (with_null_argument_ == 1 ? " has" : " have")));
    }
  }

 private:
  struct Task {
    std::string file;
    std::vector<std::pair<Record, EncodedRecord>> records;
  };

  // A chunk of a text or of a stream of ids cannot be skipped, so its errors propagate.
  EncodedRecord encode(Record& record, const std::string& file) {
    try {
      if (record.kind != Record::Kind::kBad) return encoder_.encode(record, file);
    } catch (const EncoderUnusable&) {
      throw;
    } catch (const InputError& error) {
      if (record.kind != Record::Kind::kJson) throw;
      record = {Record::Kind::kBad, error.what(), record.line};
    }
    return {};
  }

  void refuse_too_many() const {
    if (bad_.count() > BadRecords::kMostListed) refuse_bad_records();
  }

  void hand_on(const Record& record, const EncodedRecord& encoded, const std::string& file) {
    if (record.kind == Record::Kind::kBad) {
      bad_.add(file, record.line, record.bytes);
      return refuse_too_many();
    }
    has_good_record_ = has_good_record_ || encoded.shape != EncodedRecord::Shape::kNone;
    if (encoded.has_null_argument) ++with_null_argument_;
    if (skips_ || bad_.count() == 0) fitter_.add(record, encoded, file);
  }

  bool skips_;
  BadRecords bad_;
  bool has_good_record_ = false;
  int64_t with_null_argument_ = 0;
  const std::vector<int>& cores_;
  LengthFitter& fitter_;
  RecordEncoder encoder_;
  Task waiting_;
  size_t waiting_bytes_ = 0;
  std::deque<std::future<Task>> running_;
};

}  // namespace

int64_t stored_bytes(const std::vector<Path>& files) {
  int64_t bytes = 0;
  std::error_code ignored;
  for (const Path& file : files)
    bytes += is_regular_file(file, ignored) ? static_cast<int64_t>(file_size(file)) : 0;
  return bytes;
}

std::vector<Path> files_of(const Sources& sources) {
  std::vector<Path> files;
  for (const std::vector<Path>& source : sources)
    files.insert(files.end(), source.begin(), source.end());
  return files;
}

void tokenize_files(const Sources& sources, const DataOptions& options,
                    const std::vector<int>& cores, DatasetWriter& writer, Log& log) {
  const std::string task = "tokenising";
  const int64_t total = stored_bytes(files_of(sources));
  int64_t done = 0;
  double reported = 0;
  LengthFitter fitter(options, writer);
  Pipeline pipeline(options, cores, fitter);
  std::vector<std::string> empty_files;
  const auto add_file = [&](const Path& path) {
    try {
      InputFile file(path);
      read_records(file, options, [&](Record record) {
        pipeline.add(std::move(record), path);
        if (seconds_now() - reported < 0.05) return;
        reported = seconds_now();
        log.progress(task, std::min(done + file.position(), total - 1), total);
      });
    } catch (const EmptyFile& empty) {
      // Tools that write shards leave empty files. An empty pipe means that its command failed.
      if (!is_regular_file(path)) throw;
      empty_files.emplace_back(empty.what());
    } catch (const InputError& error) {
      pipeline.fail(error, path);
    }
    pipeline.start_task(path);
    done += stored_bytes({path});
  };
  for (const std::vector<Path>& files : sources) {
    std::ranges::for_each(files, add_file);
    if (empty_files.size() == files.size()) throw InputError("{}", first_few(empty_files));
    if (!empty_files.empty())
      fitter.provenance().warnings.push_back(first_few(std::exchange(empty_files, {})));
    pipeline.finish_all_but(0);
    fitter.end_source();
  }
  pipeline.finish();
  fitter.finish();
  log.progress(task, total, total);
}

}  // namespace zerotrain
