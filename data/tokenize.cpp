#include "data/tokenize.h"

#include <algorithm>
#include <deque>
#include <future>
#include <utility>

#include "comm/job/cores.h"
#include "data/record_encoder.h"
#include "data/sample_cutter.h"
#include "device/timeline.h"

namespace zerotrain {
namespace {

constexpr size_t kBytesOfATask = size_t{1} << 17;

// Encodes a few tasks' records at once, and hands them on in their order.
class Pipeline {
 public:
  Pipeline(const DataOptions& options, const std::vector<int>& cores, SampleCutter& cutter)
      : cores_(cores), cutter_(cutter), encoder_(options) {}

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
          for (auto& [record, encoded] : task.records) encoded = encoder_.encode(record, task.file);
          return std::move(task);
        }));
    finish_all_but(cores_.size());
  }

  // After an error nothing runs any more, so the first stays the one to report.
  void finish_all_but(size_t count) {
    std::deque<std::future<Task>> running = std::exchange(running_, {});
    for (; running.size() > count; running.pop_front()) {
      const Task task = running.front().get();
      for (const auto& [record, encoded] : task.records) cutter_.add(record, encoded, task.file);
    }
    running_ = std::move(running);
  }

  const RecordEncoder& encoder() const { return encoder_; }

 private:
  struct Task {
    std::string file;
    std::vector<std::pair<Record, EncodedRecord>> records;
  };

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
  SampleCutter cutter(options, writer);
  Pipeline pipeline(options, cores, cutter);
  const auto add_file = [&](const Path& path) {
    try {
      InputFile file(path);
      read_records(file, options, [&](Record record) {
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
  };
  for (const std::vector<Path>& files : sources) {
    std::ranges::for_each(files, add_file);
    pipeline.finish_all_but(0);
    cutter.end_source();
  }
  pipeline.encoder().check_columns_were_found();
  cutter.finish();
  log.progress(task, total, total);
}

}  // namespace zerotrain
