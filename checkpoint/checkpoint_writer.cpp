#include "checkpoint/checkpoint_writer.h"

#include <c10/util/ScopeExit.h>

#include <random>

#include "checkpoint/checkpoint_folder.h"
#include "checkpoint/safetensors.h"
#include "core/checksum.h"
#include "core/host_memory.h"

namespace zerotrain {
namespace {

// The snapshot is counted in fp32 words, and each holding starts on one.
int64_t words_of(const Holding& holding) {
  return ceil_div(holding.data.size() * size_of(holding.data.dtype()), 4);
}

std::string new_save_id() {
  std::random_device entropy;
  return formatted("{:08x}{:08x}{:08x}{:08x}", entropy(), entropy(), entropy(), entropy());
}

// Writes a file front to back, and keeps count of what went in.
class RecordedFile {
 public:
  RecordedFile(const Path& folder, std::string name)
      : file_(File::create(folder / name)), record_{std::move(name)} {}

  void append(const void* data, int64_t bytes) {
    file_.write_at(record_.bytes, data, bytes);
    checksum_.add(data, bytes);
    record_.bytes += bytes;
  }

  FileRecord close() {
    file_.sync();
    record_.checksum = checksum_.hex();
    return record_;
  }

 private:
  File file_;
  Checksum checksum_;
  FileRecord record_;
};

void drain_from_host(const std::vector<Holding>& holdings, const SliceSink& sink) {
  for (const auto& [slice, data] : holdings) {
    data.wait();
    sink(slice, data.dtype(), data.tensor().data_ptr());
  }
}

}  // namespace

CheckpointWriter::CheckpointWriter(Job& job, Ledger& ledger, SaveOptions options, Log& log)
    : job_(job),
      ledger_(ledger),
      options_(std::move(options)),
      log_(log),
      channel_(job.unique_prefix()) {}

CheckpointWriter::~CheckpointWriter() {
  // After an error, the thread might wait for ever for a rank that never began this save.
  if (std::uncaught_exceptions() > exceptions_in_flight_) job_.cancel();
  if (pending_.valid()) pending_.wait();
}

void CheckpointWriter::check() {
  if (pending_.valid() && pending_.wait_for(std::chrono::seconds(0)) == std::future_status::ready)
    finish();
}

void CheckpointWriter::finish() {
  if (pending_.valid()) pending_.get();
}

bool CheckpointWriter::reserve_snapshot(const StateHoldings& state) {
  if (snapshot_) return snapshot_->defined();
  int64_t words = 0;
  for (const auto& [kind, holdings] : state) {
    for (const Holding& holding : holdings) words += words_of(holding);
  }
  const int64_t limit =
      options_.snapshot_limit.value_or(available_host_memory() / 2 / job_.membership().local_size);
  snapshot_.emplace();
  try {
    if (4 * words <= limit)
      snapshot_ = ledger_.allocate(Category::kStaging, words, DType::kFp32, Memory::kPinned);
  } catch (const CapacityError&) {  // NOLINT(bugprone-empty-catch): noted below
  }
  if (!snapshot_->defined()) {
    log_.note(
        formatted("there is no room in RAM for a snapshot of {} a rank, so training waits while a "
                  "checkpoint is written",
                  human_bytes(4 * words)));
  }
  return snapshot_->defined();
}

// The copies run beside the next forward pass; the next update waits for them by itself.
StateHoldings CheckpointWriter::take_snapshot(StateHoldings state) {
  ZEROTRAIN_ASSERT(snapshot_);
  int64_t word = 0;
  for (auto& [kind, holdings] : state) {
    for (Holding& holding : holdings) {
      const Buffer copy = snapshot_->slice({word, word + words_of(holding)})
                              .reinterpret(holding.data.dtype())
                              .slice({0, holding.data.size()});
      word += words_of(holding);
      ledger_.device().download().copy(copy, std::exchange(holding.data, copy));
    }
  }
  return state;
}

void CheckpointWriter::save(Manifest manifest,
                            const std::map<std::string, std::string>& model_files,
                            StateHoldings state) {
  finish();
  if (!reserve_snapshot(state)) {
    return write(std::move(manifest), model_files, state,
                 [&](const auto& holdings, const SliceSink& sink) {
                   drain_holdings(holdings, sink, ledger_);
                 });
  }
  pending_ = std::async(std::launch::async, &CheckpointWriter::write, this, std::move(manifest),
                        model_files, take_snapshot(std::move(state)), drain_from_host);
}

void CheckpointWriter::write(Manifest manifest,
                             const std::map<std::string, std::string>& model_files,
                             const StateHoldings& state, const Drain& drain) {
  const bool leads = job_.rank() == 0;
  const Path finished = checkpoint_path(options_.folder, manifest.engine.step);
  const Path partial = partial_path(finished);
  // What a failed save wrote may be what fills the disk.
  const auto tidy = c10::make_scope_exit([&, exceptions = std::uncaught_exceptions()] {
    std::error_code ignored;
    if (std::uncaught_exceptions() > exceptions) remove_all(partial, ignored);
  });
  if (leads) {
    if (exists(finished)) throw Error("cannot save {}: it exists already", finished.string());
    create_directories(partial / "model");
  }
  manifest.save_id = exchange(leads ? new_save_id() : "").front();
  manifest.ranks = job_.size();

  Json own_files = Json::array();
  for (const auto& [kind, holdings] : state) {
    if (holdings.empty()) continue;
    SafetensorsHeader header{.metadata = {{"save_id", manifest.save_id}}};
    for (const Holding& holding : holdings) {
      header.tensors.push_back(
          {std::to_string(header.tensors.size()), holding.data.dtype(), {holding.data.size()}});
    }
    RecordedFile file(partial, formatted("{}-{:05}.safetensors", name_of(kind), job_.rank()));
    const std::string opening = encode_safetensors_header(header).bytes;
    file.append(opening.data(), std::ssize(opening));
    drain(holdings, [&](const Slice& slice, DType dtype, const void* data) {
      file.append(data, slice.size() * size_of(dtype));
    });
    FileRecord record = file.close();
    record.state = kind;
    for (const Holding& holding : holdings) record.slices.push_back(holding.slice);
    own_files.push_back(file_record_to_json(record));
  }

  // The lists of slices go through files: they can be larger than the store takes.
  const auto list_of = [&](int rank) { return partial / formatted("files-{}.json", rank); };
  write_file(list_of(job_.rank()), own_files.dump());
  exchange("");
  if (leads) {
    Json files = Json::array();
    for (int rank = 0; rank < job_.size(); ++rank) {
      for (Json& record : Json::parse(read_text_file(list_of(rank))))
        files.push_back(std::move(record));
      remove(list_of(rank));
    }
    for (const auto& [name, contents] : model_files) {
      RecordedFile file(partial, "model/" + name);
      file.append(contents.data(), std::ssize(contents));
      files.push_back(file_record_to_json(file.close()));
    }
    File::open_folder(partial / "model").sync();
    write_file(partial / kManifestFile, encode_manifest(manifest, files));
    publish(partial, finished);
    if (options_.keep_last) keep_newest_checkpoints(options_.folder, *options_.keep_last);
  }
  exchange("");
}

}  // namespace zerotrain
