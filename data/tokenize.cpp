#include "data/tokenize.h"

#include <deque>
#include <future>

#include "comm/cores.h"
#include "core/timeline.h"
#include "data/packer.h"
#include "data/record_encoder.h"

namespace zerotrain {
namespace {

constexpr size_t kBytesOfATask = size_t{1} << 17;

// Turns encoded records into samples of the greatest length.
class SampleCutter {
 public:
  SampleCutter(const DataOptions& options, DatasetWriter& writer)
      : options_(options), writer_(writer), packer_(writer, options.max_length) {}

  void add(const Record& record, const EncodedRecord& encoded) {
    if (!provenance_.end_of_turn) provenance_.end_of_turn = encoded.end_of_turn;
    if (encoded.closed_by_us) ++provenance_.closed_chats;
    if (encoded.dated) provenance_.clock = options_.clock;
    if (record.kind == Record::Kind::kJson) return add_sequence({encoded.tokens, encoded.labels});

    document_.insert(document_.end(), encoded.tokens.begin(), encoded.tokens.end());
    std::span rest(document_);
    while (std::ssize(rest) >= (record.last ? 1 : options_.max_length)) {
      const std::span window = rest.first(std::min<size_t>(rest.size(), options_.max_length));
      add_sequence({window, window});
      rest = rest.subspan(window.size());
    }
    document_.erase(document_.begin(), document_.end() - std::ssize(rest));
  }

  void finish() {
    packer_.flush();
    writer_.finish(provenance_);
  }

 private:
  void add_sequence(Sequence sequence) {
    ++provenance_.record_lengths[std::ssize(sequence.tokens)];
    const size_t kept = std::min<size_t>(sequence.tokens.size(), options_.max_length);
    sequence = {sequence.tokens.first(kept), sequence.labels.first(kept)};
    if (sequence.target_count() == 0) ++provenance_.untrained;
    options_.packing ? packer_.add(sequence) : writer_.add({&sequence, 1});
  }

  const DataOptions& options_;
  DatasetWriter& writer_;
  Packer packer_;
  Provenance provenance_;
  TokenIds document_;  // what is left of a whole file's tokens
};

// Encodes a few tasks' records at once, and hands them on in their order.
class Pipeline {
 public:
  Pipeline(const DataOptions& options, const std::vector<int>& cores, SampleCutter& cutter)
      : cores_(cores), cutter_(cutter), encoder_(options) {}

  void add(Record record, const Path& file) {
    waiting_bytes_ += sizeof record + record.bytes.size();
    waiting_.emplace_back(std::move(record), EncodedRecord());
    if (waiting_bytes_ >= kBytesOfATask) start_task(file);
  }

  void start_task(const Path& file) {
    waiting_bytes_ = 0;
    running_.push_back(
        std::async(std::launch::async,
                   [this, name = file.string(), task = std::exchange(waiting_, {})]() mutable {
                     bind_to(cores_);
                     for (auto& [record, encoded] : task) encoded = encoder_.encode(record, name);
                     return std::move(task);
                   }));
    finish_all_but(cores_.size());
  }

  // After an error nothing runs any more, so the first stays the one to report.
  void finish_all_but(size_t count) {
    std::deque<std::future<Task>> running = std::exchange(running_, {});
    for (; running.size() > count; running.pop_front()) {
      for (const auto& [record, encoded] : running.front().get()) cutter_.add(record, encoded);
    }
    running_ = std::move(running);
  }

 private:
  using Task = std::vector<std::pair<Record, EncodedRecord>>;

  const std::vector<int>& cores_;
  SampleCutter& cutter_;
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

void tokenize_files(const std::vector<Path>& files, const DataOptions& options,
                    const std::vector<int>& cores, DatasetWriter& writer, Log& log) {
  const std::string task = "tokenising";
  const int64_t total = stored_bytes(files);
  int64_t done = 0;
  double reported = 0;
  SampleCutter cutter(options, writer);
  Pipeline pipeline(options, cores, cutter);
  for (const Path& path : files) {
    try {
      InputFile file(path);
      read_records(file, options.vocabulary, [&](Record record) {
        pipeline.add(std::move(record), path);
        if (seconds_now() - reported < 0.05) return;
        reported = seconds_now();
        log.progress(task, std::min(done + file.position(), total - 1), total);
      });
    } catch (const InputError&) {  // a record before the place may be what is wrong
      pipeline.start_task(path);
      pipeline.finish_all_but(0);
      throw;
    }
    pipeline.start_task(path);
    done += stored_bytes({path});
  }
  pipeline.finish_all_but(0);
  cutter.finish();
  log.progress(task, total, total);
}

}  // namespace zerotrain
