#include "checkpoint/formats/deepspeed_import.h"

#include <bit>

#include "core/error.h"

namespace zerotrain {
namespace {

using LocalTensor = DeepSpeedTensors::LocalTensor;
using LocalTensors = DeepSpeedTensors::LocalTensors;
using TensorCheck = std::function<void(const TorchFile& file, const PickleNode& tensor)>;

// Tensors from several files, end to end.
class FlatRun {
 public:
  void append(StoredSlice part) {
    part.slice.range = part.slice.range.shifted(size_);
    size_ = part.slice.range.end;
    parts_.push_back(std::move(part));
  }

  int64_t size() const { return size_; }

  // Gives the elements `wanted` to `tensor`, as its elements from `position` on.
  void assign(Range wanted, LocalTensor& tensor, int64_t position) const {
    for (StoredSlice part : parts_) {
      const Range shared = part.slice.range.intersect(wanted);
      if (shared.empty()) continue;
      part.offset += (shared.begin - part.slice.range.begin) * size_of(part.dtype);
      part.slice.range = shared.shifted(position - wanted.begin);
      tensor.slices.push_back(std::move(part));
    }
  }

 private:
  std::vector<StoredSlice> parts_;
  int64_t size_ = 0;
};

// Reads the files of one tensor-parallel rank.
class RankReader {
 public:
  RankReader(const DeepSpeedFiles& files, int tensor_rank,
             const std::vector<std::string>& moment_keys, const TensorCheck& check)
      : files_(files),
        tensor_rank_(tensor_rank),
        moment_keys_(moment_keys),
        check_(check),
        model_(files.model_states(0, tensor_rank)) {}

  // The master weights, and then each of the moments.
  std::vector<LocalTensors> trained() const {
    std::vector<Partitions> kinds(1 + moment_keys_.size());
    std::optional<double> updates;
    for (int rank = 0; rank < files_.data_ranks(); ++rank) {
      const OptimizerShard shard(files_.optimizer_states(rank, tensor_rank_));
      if (rank == 0) updates = shard.updates();
      expect_same_step(shard.updates() == updates, shard.file());
      add_partitions(shard, kinds);
    }
    std::vector<LocalTensors> found;
    found.reserve(kinds.size());
    for (const Partitions& kind : kinds)
      found.push_back(files_.is_stage3() ? from_stage3(kind) : from_stage2(kind));
    return found;
  }

  // The frozen parameters and the buffers.
  LocalTensors untrained(const LocalTensors& trained) const {
    LocalTensors found;
    add_frozen(found);
    const PickleNode& root = model_.root();
    const auto add = [&](const std::string& name, const PickleNode& tensor) {
      if (!TorchFile::is_floating_point(tensor) || trained.contains(name) || found.contains(name))
        return;
      const StoredSlice stored = checked(model_, tensor, name);
      found[name] = {stored.slice.shape, {stored}};
    };
    for (const PickleNode* name : root["buffer_names"].items)
      add(name->text, root["module"][name->text]);
    // Stage 1 does not list its frozen parameters, but its module has them.
    if (files_.is_stage3() || !root["frozen_param_shapes"].is_none()) return found;
    for (const auto& [name, tensor] : root["module"].entries) {
      if (root["shared_params"][name->text].is_none()) add(name->text, *tensor);
    }
    return found;
  }

 private:
  // The flat partitions of one kind of state, by data-parallel rank and then by group.
  using Partitions = std::vector<std::vector<StoredSlice>>;

  void expect_same_step(bool condition, const TorchFile& file) const {
    files_.expect(condition, formatted("{} is from another step", file.path().filename().string()));
  }

  StoredSlice checked(const TorchFile& file, const PickleNode& tensor,
                      const std::string& name) const {
    StoredSlice stored = file.locate(tensor, name);
    check_(file, tensor);
    return stored;
  }

  void add_partitions(const OptimizerShard& shard, std::vector<Partitions>& kinds) const {
    for (Partitions& kind : kinds) kind.emplace_back();
    const std::vector<const PickleNode*> states = shard.states();
    for (const PickleNode* group : shard.master_weights()) {
      const size_t index = kinds[0].back().size();
      const StoredSlice weights = checked(shard.file(), *group, "a group of master weights");
      kinds[0].back().push_back(weights);
      for (size_t m = 0; m < moment_keys_.size(); ++m) {
        const std::string& key = moment_keys_[m];
        const std::string lack =
            formatted("{} lacks part of {}", shard.file().path().filename().string(), key);
        files_.expect(index < states.size() && !(*states[index])[key].is_none(), lack);
        StoredSlice moment = checked(shard.file(), (*states[index])[key], key);
        files_.expect(moment.slice.size() >= weights.slice.size(), lack);
        moment.slice =
            weights.slice;  // the moments keep the padding that the weights are saved without
        kinds[1 + m].back().push_back(std::move(moment));
      }
    }
  }

  // At stages 1 and 2, a group's parameters lie end to end, and each rank has one partition of
  // them.
  LocalTensors from_stage2(const Partitions& ranks) const {
    const auto& groups = model_.root()["param_shapes"].items;
    std::vector<FlatRun> runs(groups.size());
    for (const std::vector<StoredSlice>& partitions : ranks) {
      files_.expect(partitions.size() == groups.size(),
                    "its shards have different numbers of parameter groups");
      for (size_t g = 0; g < groups.size(); ++g) runs[g].append(partitions[g]);
    }
    LocalTensors found;
    for (size_t g = 0; g < groups.size(); ++g) {
      int64_t used = 0;
      for (const auto& [name, sizes] : groups[g]->entries) {
        LocalTensor& tensor = found[name->text] = {model_.shape_from(*sizes)};
        runs[g].assign(Range{0, element_count(tensor.shape)}.shifted(used), tensor, 0);
        used += element_count(tensor.shape);
      }
      const int64_t padding_unit = int64_t{2} * files_.data_ranks();
      files_.expect(round_up(used, padding_unit) == round_up(runs[g].size(), padding_unit),
                    "its shards do not add up to its parameters");
    }
    return found;
  }

  // At stage 3, each parameter has an equal partition for each rank, and a rank's partitions lie
  // end to end.
  LocalTensors from_stage3(const Partitions& ranks) const {
    LocalTensors found;
    for (int rank = 0; rank < files_.data_ranks(); ++rank) {
      FlatRun run;
      for (const StoredSlice& group : ranks[rank]) run.append(group);
      int64_t used = 0;
      for (const PickleNode* group : model_.root()["param_shapes"].items) {
        for (const auto& [name, sizes] : group->entries) {
          LocalTensor& tensor = found[name->text];
          tensor.shape = model_.shape_from(*sizes);
          used += assign_partition(run, used, tensor, rank);
        }
      }
      files_.expect(used == run.size(), "its shards do not add up to its parameters");
    }
    return found;
  }

  // Returns the partition's size with its padding.
  int64_t assign_partition(const FlatRun& run, int64_t start, LocalTensor& tensor, int rank) const {
    const int64_t count = element_count(tensor.shape);
    const int64_t partition = files_.is_stage3() ? ceil_div(count, files_.data_ranks()) : count;
    run.assign({start, start + std::min(partition, count - rank * partition)}, tensor,
               rank * partition);
    return partition;
  }

  void add_frozen(LocalTensors& found) const {
    for (int rank = 0; rank < (files_.is_stage3() ? files_.data_ranks() : 1); ++rank) {
      const TorchFile file(files_.model_states(rank, tensor_rank_));
      expect_same_step(file.root()["global_steps"].integer == files_.step(), file);
      for (const auto& [name, sizes] : file.root()["frozen_param_shapes"].entries) {
        LocalTensor& tensor = found[name->text];
        tensor.shape = file.shape_from(*sizes);
        FlatRun run;
        run.append(checked(file, file.root()["frozen_param_fragments"][name->text], name->text));
        assign_partition(run, 0, tensor, rank);
      }
    }
  }

  const DeepSpeedFiles& files_;
  int tensor_rank_;
  const std::vector<std::string>& moment_keys_;
  const TensorCheck& check_;
  TorchFile model_;
};

// Puts the ranks' parts of one tensor side by side, along the dimension in which they fall short.
void join_parts(const std::string& name, const Shape& shape,
                const std::vector<const LocalTensor*>& parts, const Path& folder,
                std::vector<StoredSlice>& joined) {
  const auto add = [&](const LocalTensor& part, const Shape& whole, Box box) {
    for (StoredSlice stored : part.slices) {
      stored.slice = {name, whole, box, stored.slice.range};
      joined.push_back(std::move(stored));
    }
  };
  const Shape& first = parts.front()->shape;
  // The tensor is replicated, or else its shape is wrong, which the caller reports with both
  // shapes.
  if (first == shape || parts.size() == 1 || first.size() != shape.size())
    return add(*parts.front(), first, Box::whole(first));

  const size_t dim = std::ranges::mismatch(first, shape).in1 - first.begin();
  int64_t done = 0;
  for (const LocalTensor* part : parts) {
    Shape expected = shape;
    if (part->shape.size() == shape.size()) expected[dim] = part->shape[dim];
    if (part->shape != expected) break;
    add(*part, shape, Box::along(shape, dim, {done, done + expected[dim]}));
    done += expected[dim];
  }
  if (done != shape[dim]) {
    throw InputError(
        "{}: the tensor-parallel parts of {} do not make the shape {} that config.json implies",
        folder.string(), name, describe(shape));
  }
}

bool has_several_parts(const std::string& tensor, const Architecture& architecture) {
  return is_expert_tensor(tensor) ||
         std::ranges::any_of(architecture.traits(), [&](const SublayerTraits& sublayer) {
           return !sublayer.fused_module.empty() &&
                  tensor.find(sublayer.fused_module) != std::string::npos;
         });
}

}  // namespace

DeepSpeedTensors::DeepSpeedTensors(const DeepSpeedFiles& files,
                                   const std::vector<std::string>& moment_keys, int part, int parts,
                                   const std::function<void()>& progress)
    : folder_(files.folder()), trained_(1 + moment_keys.size()) {
  // The ranks take turns for tensors of like size, so that each gets its share of the large ones.
  std::map<int, int> turns;
  const TensorCheck check = [&](const TorchFile& file, const PickleNode& tensor) {
    const auto size = static_cast<uint64_t>(file.locate(tensor, "").slice.size());
    if (turns[static_cast<int>(std::bit_width(size))]++ % parts == part)
      file.verify(tensor, progress);
    progress();
  };
  for (int rank = 0; rank < files.tensor_ranks(); ++rank) {
    const RankReader reader(files, rank, moment_keys, check);
    std::vector<LocalTensors> kinds = reader.trained();
    untrained_.push_back(reader.untrained(kinds[0]));
    for (size_t kind = 0; kind < kinds.size(); ++kind)
      trained_[kind].push_back(std::move(kinds[kind]));
  }
}

std::vector<StoredSlice> DeepSpeedTensors::joined(const std::vector<LocalTensors>& ranks,
                                                  const Architecture& architecture) const {
  std::map<std::string, Shape> shapes;
  for (const TensorSpec& tensor : tensors_of(build_language_model(architecture)))
    shapes[tensor.name] = tensor.shape;
  std::vector<StoredSlice> slices;
  for (const auto& [name, own] : ranks.front()) {
    const Shape shape = shapes.contains(name) ? shapes[name] : own.shape;
    if (ranks.size() > 1 && shape != own.shape && has_several_parts(name, architecture)) {
      throw InputError(
          "{}: {} is a fused weight that AutoTP has split, which zerotrain cannot merge",
          folder_.string(), name);
    }
    std::vector<const LocalTensor*> parts;
    parts.reserve(ranks.size());
    for (const LocalTensors& rank : ranks) {
      if (rank.contains(name)) parts.push_back(&rank.at(name));
    }
    join_parts(name, shape, parts, folder_, slices);
  }
  return slices;
}

}  // namespace zerotrain
