#include "checkpoint/formats/deepspeed_import.h"

#include "checkpoint/formats/safetensors.h"
#include "checkpoint/formats/torch_file.h"
#include "core/error.h"

namespace zerotrain {
namespace {

// A parameter as one tensor-parallel rank has it. Its slices' ranges count within this shape.
struct LocalTensor {
  Shape shape;
  std::vector<StoredSlice> slices;
};

using LocalTensors = std::map<std::string, LocalTensor>;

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

// The files of one tensor-parallel rank.
class RankFiles {
 public:
  RankFiles(Path folder, int tensor_rank)
      : folder_(std::move(folder)),
        tensor_rank_(tensor_rank),
        stage3_(exists(folder_ / shard_name(0, 0, "model")) ||
                !exists(folder_ / "mp_rank_00_model_states.pt")),
        model_(model_path(0)),
        data_size_(read_data_size()) {}

  int64_t tensor_size() const {
    return std::max<int64_t>(model_.root()["mp_world_size"].integer, 1);
  }
  int64_t step() const { return model_.root()["global_steps"].integer; }

  LocalTensors tensors() const {
    LocalTensors found;
    stage3_ ? add_stage3(found) : add_stage2(found);
    add_frozen(found);
    return found;
  }

 private:
  static std::string shard_name(int data_rank, int tensor_rank, std::string_view kind) {
    return formatted("zero_pp_rank_{}_mp_rank_{:02}_{}_states.pt", data_rank, tensor_rank, kind);
  }

  Path model_path(int data_rank) const {
    return folder_ / (stage3_ ? shard_name(data_rank, tensor_rank_, "model")
                              : formatted("mp_rank_{:02}_model_states.pt", tensor_rank_));
  }

  Path optimizer_path(int data_rank) const {
    const bool bf16 = exists(folder_ / ("bf16_" + shard_name(0, 0, "optim"))) ||
                      exists(folder_ / ("bf16_" + shard_name(1, 0, "optim")));
    return folder_ / ((bf16 ? "bf16_" : "") + shard_name(data_rank, tensor_rank_, "optim"));
  }

  int read_data_size() const {
    const TorchFile first(optimizer_path(0));
    const PickleNode& count = first.root()["optimizer_state_dict"]["partition_count"];
    // DeepSpeed stores one count, or a count for each group.
    const int64_t size = count.items.empty() ? count.integer : count.item(0).integer;
    expect(size >= 1 && size < (1 << 20), "it does not say how many ranks wrote it");
    return static_cast<int>(size);
  }

  void expect(bool condition, std::string_view problem) const {
    if (!condition)
      throw InputError("{} is not a consistent ZeRO checkpoint: {}", folder_.string(), problem);
  }

  // A rank's flat partitions of the master weights, one for each group.
  std::vector<StoredSlice> flat_groups(int data_rank) const {
    const TorchFile file(optimizer_path(data_rank));
    std::vector<StoredSlice> groups;
    for (const PickleNode* group :
         file.root()["optimizer_state_dict"]
                    [stage3_ ? "fp32_flat_groups" : "single_partition_of_fp32_groups"]
                        .items) {
      groups.push_back(file.locate(*group, "a group of master weights"));
      file.verify(*group);
    }
    return groups;
  }

  // At stages 1 and 2, a group's parameters lie end to end, and each rank has one partition of
  // them.
  void add_stage2(LocalTensors& found) const {
    const auto& groups = model_.root()["param_shapes"].items;
    std::vector<FlatRun> runs(groups.size());
    for (int rank = 0; rank < data_size_; ++rank) {
      const std::vector<StoredSlice> partitions = flat_groups(rank);
      expect(partitions.size() == groups.size(),
             "its shards have different numbers of parameter groups");
      for (size_t g = 0; g < groups.size(); ++g) runs[g].append(partitions[g]);
    }
    for (size_t g = 0; g < groups.size(); ++g) {
      int64_t used = 0;
      for (const auto& [name, sizes] : groups[g]->entries) {
        LocalTensor& tensor = found[name->text] = {model_.shape_from(*sizes)};
        runs[g].assign(Range{0, element_count(tensor.shape)}.shifted(used), tensor, 0);
        used += element_count(tensor.shape);
      }
      const int64_t padding_unit = int64_t{2} * data_size_;
      expect(round_up(used, padding_unit) == round_up(runs[g].size(), padding_unit),
             "its shards do not add up to its parameters");
    }
  }

  // At stage 3, each parameter has an equal partition for each rank, and a rank's partitions lie
  // end to end.
  void add_stage3(LocalTensors& found) const {
    for (int rank = 0; rank < data_size_; ++rank) {
      FlatRun run;
      for (const StoredSlice& group : flat_groups(rank)) run.append(group);
      int64_t used = 0;
      for (const PickleNode* group : model_.root()["param_shapes"].items) {
        for (const auto& [name, sizes] : group->entries) {
          LocalTensor& tensor = found[name->text];
          tensor.shape = model_.shape_from(*sizes);
          used += assign_partition(run, used, tensor, rank);
        }
      }
      expect(used == run.size(), "its shards do not add up to its parameters");
    }
  }

  // Returns the partition's size with its padding.
  int64_t assign_partition(const FlatRun& run, int64_t start, LocalTensor& tensor, int rank) const {
    const int64_t count = element_count(tensor.shape);
    const int64_t partition = stage3_ ? ceil_div(count, data_size_) : count;
    run.assign({start, start + std::min(partition, count - rank * partition)}, tensor,
               rank * partition);
    return partition;
  }

  void add_frozen(LocalTensors& found) const {
    for (int rank = 0; rank < (stage3_ ? data_size_ : 1); ++rank) {
      const TorchFile file(model_path(rank));
      expect(file.root()["global_steps"].integer == step(),
             formatted("{} is from another step", file.path().filename().string()));
      for (const auto& [name, sizes] : file.root()["frozen_param_shapes"].entries) {
        LocalTensor& tensor = found[name->text];
        tensor.shape = file.shape_from(*sizes);
        FlatRun run;
        const PickleNode& fragment = file.root()["frozen_param_fragments"][name->text];
        run.append(file.locate(fragment, name->text));
        file.verify(fragment);
        assign_partition(run, 0, tensor, rank);
      }
    }
  }

  Path folder_;
  int tensor_rank_;
  bool stage3_;
  TorchFile model_;
  int data_size_;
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

std::optional<Path> find_deepspeed_checkpoint(const Path& path) {
  Path folder = path;
  if (is_regular_file(path / "latest")) {
    std::string tag = read_text_file(path / "latest");
    tag.erase(tag.find_last_not_of(" \r\n") + 1);
    if (!is_inside_folder(tag) || !is_directory(path / tag)) {
      throw InputError("{} names \"{}\", which is not a folder beside it",
                       (path / "latest").string(), tag);
    }
    folder = path / tag;
  }
  if (!is_directory(folder)) return std::nullopt;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (entry.path().native().ends_with("_states.pt")) return folder;
  }
  return std::nullopt;
}

std::vector<StoredSlice> list_deepspeed_weights(const Path& folder,
                                                const Architecture& architecture) {
  const RankFiles first(folder, 0);
  std::vector<LocalTensors> ranks = {first.tensors()};
  for (int rank = 1; rank < first.tensor_size(); ++rank) {
    const RankFiles files(folder, rank);
    if (files.step() != first.step())
      throw InputError("{} holds shards of different steps", folder.string());
    ranks.push_back(files.tensors());
  }

  std::map<std::string, Shape> shapes;
  for (const TensorSpec& tensor : tensors_of(build_language_model(architecture)))
    shapes[tensor.name] = tensor.shape;
  std::vector<StoredSlice> joined;
  for (const auto& [name, own] : ranks.front()) {
    const Shape shape = shapes.contains(name) ? shapes[name] : own.shape;
    if (ranks.size() > 1 && shape != own.shape && has_several_parts(name, architecture)) {
      throw InputError(
          "{}: {} is a fused weight that AutoTP has split, which zerotrain cannot merge",
          folder.string(), name);
    }
    std::vector<const LocalTensor*> parts;
    parts.reserve(ranks.size());
    for (LocalTensors& rank : ranks) parts.push_back(&rank[name]);
    join_parts(name, shape, parts, folder, joined);
  }
  return joined;
}

}  // namespace zerotrain
