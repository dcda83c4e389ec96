#pragma once

#include "engine/block_walker.h"
#include "engine/blocks/tensor_spec.h"
#include "engine/held_blocks.h"
#include "engine/progress.h"
#include "engine/schedules.h"
#include "kernels/attention/choice.h"
#include "zero/transfer.h"
#include "zerotrain/engine.h"

namespace zerotrain {

struct EngineOptions {
  ZeroOptions zero;
  bool fused_kernels = true;
  AttentionOptions attention;
  KernelFamilies kernel_families;
  int64_t accumulators = 0;              // how many metric accumulators the blocks use
  bool accumulates_in_training = false;  // otherwise only evaluation fills them
  bool dropout = true;
  Recompute recompute = Recompute::kNone;
  int64_t head_rows = 0;
  CopyHandicap copy_handicap;

  OptimizerOptions optimizer;
  Schedule schedule;             // null keeps the learning rate constant
  double max_gradient_norm = 1;  // 0 turns clipping off
  LossScaleOptions loss_scale;
  uint64_t seed = 0;  // for dropout, and stochastic rounding of 16-bit state
};

// Completes a pass just before it runs, with inputs that are too large to keep for a whole step.
using PassCompletion = std::function<Pass(const Pass& pass)>;

// Returns text such as "the loss was nan and the gradient of ... was not finite".
std::string describe_non_finite(const StepResult& result);

// One rank's part of a ZeRO-sharded model and its optimizer. It owns everything that it uses except
// the job, the device and the mesh, so several engines can live in one process.
//
// Construction and every non-const method are collective, and must come from one thread.
class EngineCore {
 public:
  // `model` holds the blocks of this rank's tensor-parallel part.
  EngineCore(Job& job, Device& device, std::shared_ptr<Mesh> mesh, Model model,
             EngineOptions options, Log& log);
  ~EngineCore();

  // Fills one kind of state. The source is asked for this rank's slices only.
  void load(StateKind kind, const SliceSource& source);
  // Returns this rank's shards of one kind of state of the trainable tensors. Across the ranks each
  // element appears once, as a checkpoint or an export needs.
  std::vector<LocalShard> unique_shards(StateKind kind) const {
    return optimizer_.unique_shards(kind);
  }

  EngineProgress progress() const;
  void restore(const EngineProgress& progress);

  // Takes one optimizer step. The loss is a mean over `targets`, which counts all ranks and passes.
  // Every rank must have equally many passes. If any rank asks to stop, all ranks learn of it.
  StepResult step(std::span<const Pass> passes, int64_t targets, bool request_stop = false,
                  const PassCompletion& complete = nullptr);

  // `forward`, `backward` and `update` are a step in parts, for a loss that the caller computes
  // from the last block's outputs. The step's loss is the sum over all ranks and micro-batches,
  // divided by `loss_denominator`.
  Tensors forward(const Batch& batch);
  void backward(const at::Tensor& loss, int64_t loss_denominator, int64_t micro_batch,
                int64_t micro_batches);
  StepResult update(int64_t loss_denominator, bool request_stop = false);

  // Returns one of the model's tensors, unsharded, in fp32 on the host.
  at::Tensor unsharded_weights(const TensorSpec& tensor);
  // Returns a tensor's unsharded gradient, which exists between the last `backward` and `update`.
  at::Tensor unsharded_gradient(const TensorSpec& tensor);

  // Returns the loss, summed over all ranks and passes.
  double evaluate(std::span<const Pass> passes, const PassCompletion& complete = nullptr);

  // Returns the last block's outputs for each tile, on the device.
  std::vector<Tensors> infer(const Pass& pass);
  Tensors infer(const Batch& batch) { return infer(Pass{batch}).front(); }

  // For generation. The result must not outlive the engine.
  HeldBlocks hold(Range blocks, int64_t budget) {
    return {model_, layout_, memory_tracker_, weights_, blocks, budget};
  }
  // Runs a pass of generation through those blocks. `batch` is on the device. Only the ranks that
  // divide the blocks among them take part.
  Tensors infer(HeldBlocks& blocks, const Batch& batch, const CachedPass& pass, Tensors inputs);

  // The metric accumulators of the last step or evaluation, summed over the data-parallel ranks.
  std::span<const double> accumulators() const;

  at::Device device() const { return device_.aten(); }
  const Model& model() const { return model_; }
  DType dtype() const { return options_.zero.dtype; }
  const Kernels& kernels() const { return kernels_; }
  Job& job() { return job_; }
  Mesh& mesh() { return mesh_; }
  MemoryTracker& memory_tracker() { return memory_tracker_; }

 private:
  // What the ranks tell each other, once a step.
  struct Report {
    double squared_norm = 0;
    double loss = 0;
    double peak_memory_bytes = 0;
    double peak_reserved_bytes = 0;
    double stop_requested = 0;
    double issue_order = 0;
    double out_of_memory = 0;
  };

  // The micro-batch between `forward` and `backward`. Blocks' closures may refer to the context, so
  // it does not move.
  struct Pending {
    std::unique_ptr<const Batch> batch;
    BlockContext context;
    Tensors outputs;
  };

  // Calls `run`. If LibTorch runs out of memory in it, the error lists the memory usage by
  // category.
  void explaining_memory(const std::function<void()>& run) const;
  Batch on_device(const Batch& batch) const;
  // `batch` is `given` on the device. `loss_weight` is empty in inference. `keeps_metrics` lets the
  // blocks add to the accumulators.
  BlockContext context_for(const Batch& batch, const Batch& given,
                           std::optional<double> loss_weight, bool keeps_metrics);
  // Copies the pass to the device, and calls `walk` with its tiles.
  void with_tiles(const Pass& pass, std::optional<double> loss_weight, bool keeps_metrics,
                  const std::function<void(Tiles)>& walk);
  KeyedRandom rounding_of(int64_t micro_batch) const;
  std::optional<SumScales> scales_in_matmul(int64_t index, int64_t count) const;
  MicroStep micro_step(int64_t index, int64_t count) const;
  void begin_accumulating();
  void finish_gradients();
  void handle_non_finite(StepResult& result);
  Buffer report_field(size_t byte_offset) const;
  void add_loss(const at::Tensor& loss);
  void reduce_accumulators();
  void defer_out_of_memory();
  [[noreturn]] void abandon_step(const std::exception_ptr& own_error);
  Report exchange_reports(bool request_stop);

  int exceptions_in_flight_ = std::uncaught_exceptions();
  Job& job_;
  Device& device_;
  Model model_;
  EngineOptions options_;
  Kernels kernels_;
  Kernels host_kernels_;
  std::shared_ptr<Mesh> shared_mesh_;
  Mesh& mesh_ = *shared_mesh_;
  Layout layout_;
  MemoryTracker memory_tracker_;
  OffloadCopier copier_;
  Weights weights_;
  Gradients gradients_;
  ShardedOptimizer optimizer_;
  BlockWalker walker_;
  LossScaler scaler_;
  Buffer reports_;  // one for each rank
  Buffer reports_on_host_;
  Buffer accumulators_;
  Buffer accumulators_on_host_;
  int64_t step_ = 0;
  int64_t updates_ = 0;
  int64_t passes_ = 0;            // in the current step
  int64_t non_finite_steps_ = 0;  // consecutive steps with a non-finite gradient
  std::unique_ptr<Pending> pending_;
};

}  // namespace zerotrain
