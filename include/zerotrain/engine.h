// A sharded model and its optimizer, for a training loop of one's own.
#pragma once

#include "zerotrain/block.h"
#include "zerotrain/generation.h"
#include "zerotrain/world.h"

namespace zerotrain {

// The result of an optimizer step, which is the same on every rank.
struct StepResult {
  int64_t step = 0;  // from 1
  double loss = 0;
  double gradient_norm = 0;  // before clipping
  double learning_rate = 0;
  double loss_scale = 1;
  bool skipped = false;             // the gradient was not finite, or there was no target
  int64_t peak_memory_bytes = 0;    // model state and buffers, on the rank with the most
  int64_t peak_reserved_bytes = 0;  // all device memory, on the rank with the most
  bool stop_requested = false;
  // The last tensor whose gradient was not finite, if there was one.
  std::string non_finite_tensor;
  int64_t passes = 0;  // forward and backward passes through the model
};

enum class Mode : uint8_t {
  kTraining,
  kFrozen,  // no gradients and no optimizer
};

// One rank's part of a model. The settings are those of `zerotrain train` that shape the engine:
// the stage, precision, offload, optimizer, schedule and accumulation. Several engines can share a
// world.
//
// An engine belongs to the thread that made it, and sets that thread's CPU threads and cores as
// --threads says. On a GPU it makes that GPU the current device, computes on the stream that is
// current at construction, and makes LibTorch's 16-bit matmuls accumulate in fp32.
//
// Construction and every non-const method are collective; a rank with nothing to do passes an empty
// batch. Batches are moved to the device, and their floating-point inputs are cast to the compute
// dtype.
//
// Misuse and bad settings throw InputError, too little memory throws CapacityError, and many
// non-finite gradients in a row throw DivergenceError. After any error other than InputError, the
// engine may only be destroyed.
class Engine {
 public:
  // Loads the language model that the settings' "model" flag names, with any tensor parallelism and
  // LoRA. The engine takes the batches of tokens.h.
  Engine(World& world, const Settings& settings, Mode mode = Mode::kTraining);
  // Makes an engine of your own blocks, which start from their initial values.
  Engine(World& world, Model blocks, const Settings& settings, Mode mode = Mode::kTraining);
  // Makes an engine that reports its notes and steps to `observer`. If `blocks` is empty, it loads
  // the language model that the settings name.
  Engine(World& world, Model blocks, const Settings& settings, Mode mode, Observer& observer);
  Engine(Engine&& other) noexcept;
  ~Engine();

  at::Device device() const;
  // This rank's data-parallel replica. The ranks of a replica are those that tensor and sequence
  // parallelism divide a sample across, and must be given the same batches.
  int replica() const;
  int replicas() const;
  int64_t steps_done() const;

  // Returns the last block's outputs. Each call must be followed by `backward`, with a scalar loss
  // that was computed from those outputs. A step's gradient is that of the mean loss, over the
  // replicas and the config's gradient_accumulation_steps.
  Tensors forward(const Batch& batch);
  void backward(const at::Tensor& loss);
  // Updates the weights once gradient_accumulation_steps micro-batches are done, and otherwise
  // returns nothing.
  std::optional<StepResult> step();

  // Runs a whole step, and is faster than `forward`, `backward` and `step`. The last block must
  // return the sum of its targets' losses. `targets` is the number of targets in these
  // micro-batches, and the gradient is that of the mean loss over all replicas' targets. Every rank
  // passes equally many micro-batches, at least one. A language model's micro-batches are merged
  // into fewer passes, as --pass-tokens says.
  StepResult train(std::span<const Batch> micro_batches, int64_t targets);
  // Returns the mean loss over all replicas' targets, without computing gradients.
  double evaluate(std::span<const Batch> micro_batches, int64_t targets);
  // Returns the last block's outputs, without computing gradients.
  Tensors infer(const Batch& batch);

  // Continues this replica's prompts with a language model, between steps. Returns
  // `num_generations` answers for each, in order. The random draws depend on the seed, on
  // `steps_done`, and on a prompt's place among those of all replicas. The KV cache, and at stage 3
  // this rank's share of the layers, take memory only during the call.
  std::vector<Completion> generate(std::span<const std::vector<int32_t>> prompts,
                                   const GenerationOptions& options = {});

  // The shape of each tensor, by the name under which it is exported.
  std::map<std::string, Shape> shapes() const;
  // Returns an unsharded copy of a tensor, in fp32 on the CPU, on every rank.
  at::Tensor parameter(const std::string& name);
  // Returns an unsharded copy of a tensor's gradient, unscaled and unclipped, in fp32 on the CPU.
  // Call it between a step's last `backward` and `step`.
  at::Tensor gradient(const std::string& name);

  // Writes the checkpoint `folder`/step-N and returns its path. Call it between steps. The
  // checkpoint loads at any stage and on any number of ranks.
  std::filesystem::path save(const std::filesystem::path& folder);
  // Loads a checkpoint, or the newest checkpoint in a folder.
  void load(const std::filesystem::path& checkpoint);
  // Writes a Hugging Face folder, a PEFT adapter, or model.safetensors for your own blocks. A model
  // that zerotrain wrote in `folder` is replaced, unless the engine was loaded from it, and other
  // files beside that model are left alone. A folder that holds only other files is refused.
  void export_model(const std::filesystem::path& folder);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace zerotrain
