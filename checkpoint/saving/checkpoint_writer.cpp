#include "checkpoint/saving/checkpoint_writer.h"

#include <random>

#include "checkpoint/formats/safetensors.h"
#include "checkpoint/saving/checkpoint_folder.h"
#include "checkpoint/saving/full_disk.h"
#include "core/checksum.h"
#include "device/host_memory.h"

namespace zerotrain {
namespace {

// The snapshot is counted in fp32 words, and each local shard starts on a word.
int64_t words_of(const LocalShard& local_shard) {
  return ceil_div(local_shard.data.size() * size_of(local_shard.data.dtype()), 4);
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

FileRecord write_shard(RecordedFile& file, StateKind kind,
                       const std::vector<LocalShard>& local_shards, const std::string& save_id,
                       const CheckpointWriter::Drain& drain) {
  SafetensorsHeader header{.metadata = {{"save_id", save_id}}};
  for (const LocalShard& local_shard : local_shards) {
    header.tensors.push_back({std::to_string(header.tensors.size()),
                              local_shard.data.dtype(),
                              {local_shard.slice.size()}});
  }
  const std::string opening = encode_safetensors_header(header).bytes;
  file.append(opening.data(), std::ssize(opening));
  drain(local_shards, [&](const Slice& slice, DType dtype, const void* data) {
    file.append(data, slice.size() * size_of(dtype));
  });
  FileRecord record = file.close();
  record.state = kind;
  for (const LocalShard& local_shard : local_shards) record.slices.push_back(local_shard.slice);
  return record;
}

// A rank tells rank 0 what it wrote through a file, since the list can be too large for the store.
Path shard_list_of(const Path& folder, int rank) {
  return folder / formatted("shards-{}.json", rank);
}

FileRecord write_pass_through(const Path& folder, const std::vector<PassThroughTensor>& tensors,
                              const Job& job) {
  SafetensorsHeader header;
  for (const PassThroughTensor& tensor : tensors) header.tensors.push_back(tensor.entry());
  const std::string opening = encode_safetensors_header(header).bytes;
  RecordedFile file(folder, kPassThroughFile);
  file.append(opening.data(), std::ssize(opening));
  for (const PassThroughTensor& tensor : tensors) {
    tensor.copy_to([&](const void* data, int64_t bytes) {
      file.append(data, bytes);
      job.advance();
    });
  }
  return file.close();
}

// Adds the model's files and the manifest to the shards.
void complete(const Path& folder, const Manifest& manifest, const ModelDescription& model,
              ModelFiles others, const Job& job) {
  Json files = Json::array();
  for (int rank = 0; rank < manifest.ranks; ++rank) {
    const Path list = shard_list_of(folder, rank);
    for (Json& record : Json::parse(read_text_file(list))) files.push_back(std::move(record));
  }
  if (!model.pass_through.empty() && !manifest.needs_base())
    files.push_back(file_record_to_json(write_pass_through(folder, model.pass_through, job)));
  for (const auto& [name, contents] : model.files) others["model/" + name] = contents;
  for (const auto& [name, contents] : others) {
    const Path parent = (folder / name).parent_path();
    create_directories(parent);
    RecordedFile file(folder, name);
    file.append(contents.data(), std::ssize(contents));
    files.push_back(file_record_to_json(file.close()));
    File::open_folder(parent).sync();
  }
  File::open_folder(folder / "model").sync();
  write_file(folder / kManifestFile, encode_manifest(manifest, files));
  for (int rank = 0; rank < manifest.ranks; ++rank) remove(shard_list_of(folder, rank));
}

}  // namespace

CheckpointWriter::CheckpointWriter(Job& job, MemoryTracker& memory_tracker, SaveOptions options,
                                   Log& log)
    : job_(job),
      memory_tracker_(memory_tracker),
      options_(std::move(options)),
      log_(log),
      channel_(job.unique_prefix()) {}

CheckpointWriter::~CheckpointWriter() {
  // After an error, the thread might wait for ever for a rank that never began this save.
  if (std::uncaught_exceptions() > exceptions_in_flight_) job_.cancel();
  if (pending_.valid()) pending_.wait();
}

void CheckpointWriter::relay() {
  asked_to_stop_ = options_.is_asked_to_stop();
  const std::scoped_lock lock(notice_mutex_);
  if (!notice_.empty()) log_.warning(std::exchange(notice_, ""));
}

void CheckpointWriter::check() {
  relay();
  if (pending_.valid() && pending_.wait_for(std::chrono::seconds(0)) == std::future_status::ready)
    finish();
}

void CheckpointWriter::finish() {
  if (!pending_.valid()) return;
  for (bool done = false; !done; relay())
    done = pending_.wait_for(std::chrono::milliseconds(100)) == std::future_status::ready;
  pending_.get();
}

bool CheckpointWriter::reserve_snapshot(const StateShards& state) {
  if (snapshot_) return snapshot_->defined();
  int64_t words = 0;
  for (const auto& [kind, local_shards] : state) {
    for (const LocalShard& local_shard : local_shards) words += words_of(local_shard);
  }
  const int64_t limit =
      options_.snapshot_limit.value_or(available_host_memory() / 2 / job_.local_size());
  snapshot_.emplace();
  try {
    if (4 * words <= limit)
      snapshot_ = memory_tracker_.allocate({.count = words, .place = {Memory::kHost}});
  } catch (const CapacityError&) {  // NOLINT(bugprone-empty-catch): noted below
  }
  if (!snapshot_->defined() && options_.snapshot_limit != 0) {
    log_.note(
        formatted("too little RAM is free for a snapshot of {} for each rank, so training waits "
                  "while a checkpoint is written",
                  human_bytes(4 * words)));
  }
  return snapshot_->defined();
}

// The copies overlap the next forward pass, and the next update automatically waits for them.
StateShards CheckpointWriter::take_snapshot(StateShards state) {
  ZEROTRAIN_ASSERT(snapshot_);
  int64_t word = 0;
  for (auto& [kind, local_shards] : state) {
    for (LocalShard& local_shard : local_shards) {
      const Buffer copy = snapshot_->slice({word, word + words_of(local_shard)})
                              .reinterpret(local_shard.data.dtype())
                              .slice({0, local_shard.data.size()});
      word += words_of(local_shard);
      memory_tracker_.device().copy(copy, std::exchange(local_shard.data, copy));
    }
  }
  return state;
}

void CheckpointWriter::save(Manifest manifest, const ModelDescription& model, StateShards state) {
  finish();
  gave_up_ = false;
  manifest.settings = options_.settings;
  manifest.automatic = kind_ == SaveKind::kAutomatic;
  if (!reserve_snapshot(state)) {
    return write(
        std::move(manifest), model, state,
        [&](const auto& local_shards, const SliceSink& sink) {
          drain_shards(local_shards, sink, memory_tracker_);
        },
        [&] { relay(); });
  }
  pending_ = std::async(std::launch::async, &CheckpointWriter::write, this, std::move(manifest),
                        model, take_snapshot(std::move(state)), drain_from_host, [] {});
}

void CheckpointWriter::remove_older(const Manifest& manifest) const {
  if (kind_ == SaveKind::kSuspect) return;
  remove_automatic_checkpoints(options_.folder, manifest.engine.step);
  if (manifest.automatic || !options_.keep_last) return;
  std::vector<int64_t> kept_steps = manifest.data.former_bests;
  if (const auto& validation = manifest.data.validation; validation && validation->keeps_best)
    kept_steps.push_back(validation->best_step);
  keep_newest_checkpoints(options_.folder, *options_.keep_last, kept_steps);
}

void CheckpointWriter::write(Manifest manifest, const ModelDescription& model,
                             const StateShards& state, const Drain& drain,
                             const std::function<void()>& while_waiting) {
  const bool leads = job_.rank() == 0;
  const Path finished = checkpoint_path(options_.folder, manifest.engine.step);
  const Path partial = partial_path(finished);
  const Drain advancing = [&](const std::vector<LocalShard>& local_shards, const SliceSink& sink) {
    drain(local_shards, with_progress(sink, job_));
  };
  int64_t bytes = 0;
  for (const auto& [kind, local_shards] : state) {
    for (const LocalShard& local_shard : local_shards)
      bytes += local_shard.slice.size() * size_of(local_shard.data.dtype()) * job_.size();
  }
  PatientWrite patiently(
      job_, std::bind_front(&CheckpointWriter::exchange, this),
      formatted("a checkpoint (about {})", human_bytes(bytes)),
      [&](const std::string& message) {
        options_.free_disk_space();
        std::unique_lock lock(notice_mutex_);
        notice_ = message;
        lock.unlock();
        while_waiting();
      },
      [&] {
        while_waiting();
        return asked_to_stop_.load();
      });
  try {
    job_.set_background(formatted("during the save of step {}", manifest.engine.step));
    manifest.save_id = exchange(leads ? new_save_id() : "").front();
    manifest.ranks = job_.size();
    patiently.on_first_rank([&] {
      if (exists(finished)) throw Error("cannot save {}: it exists already", finished.string());
      create_directories(partial / "model");
    });
    patiently.on_every_rank([&] {
      Json shards = Json::array();
      for (const auto& [kind, local_shards] : state) {
        if (local_shards.empty()) continue;
        RecordedFile file(partial, formatted("{}-{:05}.safetensors", name_of(kind), job_.rank()));
        shards.push_back(file_record_to_json(
            write_shard(file, kind, local_shards, manifest.save_id, advancing)));
      }
      write_file(shard_list_of(partial, job_.rank()), shards.dump());
    });
    patiently.on_first_rank([&] { complete(partial, manifest, model, options_.own_files, job_); });
    patiently.on_first_rank([&] {
      if (!exists(finished)) publish(partial, finished);
      remove_older(manifest);
    });
  } catch (const Interrupted&) {
    if (leads) remove_partial(partial);
    gave_up_ = true;
  } catch (const std::exception& error) {
    // What was written may be what fills the disk. Removing it fails the other ranks' writes too,
    // so the cause is posted first.
    job_.fail(error);
    remove_partial(partial);
    throw;
  }
  options_.when_written();
  job_.set_background("");
}

}  // namespace zerotrain
