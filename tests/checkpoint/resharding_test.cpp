// A checkpoint that one random grid of ranks saves must load on any other, element for element.
#include <random>

#include "checkpoint/saving/checkpoint.h"
#include "checkpoint/saving/checkpoint_folder.h"
#include "checkpoint/saving/checkpoint_writer.h"
#include "kernels/ops.h"
#include "models/families/layers.h"
#include "models/initial_weights.h"
#include "tests/support/ranks.h"

namespace zerotrain {
namespace {

struct Placing {
  int tensor_size;
  int data_size;
  ZeroOptions zero;
  int64_t grain;
};

// The sharded state of one rank, with no engine around it.
struct RankState {
  RankState(Job& job, const Architecture& architecture, const Placing& grid)
      : model(build_language_model(
            architecture,
            {MeshPosition::of(job.rank(), job.size(), {grid.tensor_size}), {grid.grain}})),
        mesh(job, *device, {.grid = {grid.tensor_size}}),
        layout(model, grid.zero, mesh.position()) {}

  std::unique_ptr<Device> device = make_cpu_device(1);
  Model model;
  Mesh mesh;
  Layout layout;
  Log log;
  MemoryTracker memory_tracker{*device, log};
  OffloadCopier copier{layout, memory_tracker};
  Kernels kernels = reference_kernels();
  Weights weights{layout, memory_tracker, copier, mesh, kernels};
  Gradients gradients{layout, memory_tracker, copier, mesh, kernels, kernels};
  ShardedOptimizer optimizer{layout, memory_tracker, copier, kernels, weights, gradients};
};

class ReshardingTest : public testing::TestWithParam<int> {
 protected:
  ~ReshardingTest() override { remove_all(folder_); }

  int between(int least, int most) {
    return least + static_cast<int>(random_() % (most - least + 1));
  }

  Architecture random_architecture() {
    Architecture model = read_architecture("fixtures/checkpoint-v1/model/config.json");
    LayerSpec layer = model.layers[0];
    auto& attention = std::get<AttentionSpec>(mixer_of(layer).kind);
    auto& mlp = std::get<MlpSpec>(feed_forward_of(layer).kind);
    attention.kv_heads = between(1, 4);
    attention.heads = attention.kv_heads * between(1, 3);
    attention.head_size = int64_t{2} * between(1, 5);
    model.hidden_size = between(3, 40);
    mlp.intermediate_size = between(4, 90);
    model.vocabulary = between(4, 150);
    model.tied_head = between(0, 1) == 1;
    attention.input_bias = mlp.bias = between(0, 1) == 1;
    if (between(0, 2) == 0) {  // q, k and v in one transposed tensor, as in GPT-2
      attention.kv_heads = attention.heads;
      mlp.gated = false;
      model.weight_layout = WeightLayout::kInOut;
      attention.input_modules.resize(1);
      mlp.input_modules.resize(1);
    }
    std::ranges::fill(model.layers, layer);
    if (between(0, 1) == 0) {
      MoeSpec experts{"mlp.experts", "mlp.gate"};
      std::tie(experts.count, experts.top_k, experts.intermediate_size) =
          std::tuple(between(1, 5), 1, mlp.intermediate_size);
      experts.bias = mlp.bias;
      experts.layout = model.weight_layout;
      feed_forward_of(model.layers.back()).kind = experts;
    }
    return model;
  }

  Placing random_grid(const Architecture& model) {
    const int tensor_size = between(
        1, static_cast<int>(std::min<int64_t>(all<AttentionSpec>(model)[0].get().heads, 3)));
    const DType dtype = between(0, 1) == 0 ? DType::kFp32 : DType::kBf16;
    ZeroOptions zero{between(0, 3), between(1, 3000), dtype, dtype, dtype};
    for (Place* place : {&zero.optimizer_place, &zero.weights_place})
      *place = {static_cast<Memory>(between(0, 3) % 3), true, testing::TempDir()};
    return {tensor_size, between(1, 3), zero, between(1, 16)};
  }

  Path folder_ = Path(testing::TempDir()) / formatted("zerotrain-resharding-{}", getpid());

 private:
  std::mt19937 random_{static_cast<unsigned>(GetParam())};
};

TEST_P(ReshardingTest, AnyGridReadsWhatAnyGridSaved) {
  const Architecture architecture = random_architecture();
  std::vector<TensorSpec> tensors = tensors_of(build_language_model(architecture));
  Manifest manifest;
  for (TensorSpec& tensor : tensors) {
    tensor.initializer.deviation = 1;  // so that every element of every kind has its own value
    manifest.tensors.push_back({tensor.name, tensor.shape, tensor.name});
  }
  const auto truth = [&](StateKind kind) -> SliceSource {
    return std::bind_front(&InitialWeights::read, InitialWeights(build_language_model(architecture),
                                                                 static_cast<uint64_t>(kind)));
  };
  const auto expect_true_values = [&](StateKind kind) -> SliceSink {
    return [source = truth(kind)](const Slice& slice, DType /*fp32*/, const void* data) {
      std::vector<float> expected(slice.size());
      source(slice, DType::kFp32, expected.data());
      EXPECT_TRUE(std::equal(expected.begin(), expected.end(), static_cast<const float*>(data)))
          << slice.tensor;
    };
  };

  const Placing saver = random_grid(architecture);
  test::on_ranks(saver.tensor_size * saver.data_size, [&](Job& job) {
    RankState state(job, architecture, saver);
    StateShards unique;
    for (const StateKind kind : kStateKinds) {
      fill_shards(state.optimizer.local_shards(kind), truth(kind), state.memory_tracker);
      unique[kind] = state.optimizer.unique_shards(kind);
    }
    // Some ranks have no memory for a snapshot, and write straight from their state.
    const int64_t snapshot_limit = (job.rank() + GetParam()) % 2 == 0 ? 0 : 1 << 30;
    CheckpointWriter writer(job, state.memory_tracker,
                            {.folder = folder_, .snapshot_limit = snapshot_limit}, state.log);
    writer.save(manifest, {}, unique);
    // Training goes on at once, and must not leak into the save.
    fill_shards(unique[StateKind::kWeights], truth(StateKind::kFirstMoment), state.memory_tracker);
    writer.finish();
  });

  const Checkpoint checkpoint(checkpoint_path(folder_, 0));
  checkpoint.verify();
  const Placing reader = random_grid(architecture);
  test::on_ranks(reader.tensor_size * reader.data_size, [&](Job& job) {
    RankState state(job, architecture, reader);
    for (const Memory memory :
         {Memory::kDevice, Memory::kDisk})  // the planned usage, to within a few scalars
      EXPECT_NEAR(state.memory_tracker.usage().of(memory), state.layout.usage().of(memory), 64);
    for (const StateKind kind : kStateKinds) {
      const std::vector<LocalShard> local_shards = state.optimizer.local_shards(kind);
      fill_shards(local_shards, checkpoint.open(kind).source(), state.memory_tracker);
      drain_shards(local_shards, expect_true_values(kind), state.memory_tracker);
    }
  });
  for (const TensorSpec& tensor : tensors) {  // unsharded, as consolidation reads them
    const Slice whole = Slice::whole(tensor.name, tensor.shape);
    std::vector<float> values(whole.size());
    checkpoint.open(StateKind::kWeights).read(whole, DType::kFp32, values.data());
    expect_true_values(StateKind::kWeights)(whole, DType::kFp32, values.data());
  }
}

INSTANTIATE_TEST_SUITE_P(Seeds, ReshardingTest, testing::Range(0, 30));

}  // namespace
}  // namespace zerotrain
