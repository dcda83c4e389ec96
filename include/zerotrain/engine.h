// A sharded model and its optimizer, for a training loop of one's own.
#pragma once

#include "zerotrain/block.h"
#include "zerotrain/world.h"

namespace zerotrain {

// The same on every rank.
struct StepResult {
  int64_t step = 0;  // from 1
  double loss = 0;
  double gradient_norm = 0;  // before clipping
  double learning_rate = 0;
  double loss_scale = 1;
  bool skipped = false;             // the gradient was not finite, or there was no target
  int64_t peak_memory_bytes = 0;    // in the worst rank's ledger
  int64_t peak_reserved_bytes = 0;  // all that the worst rank has taken of its device
  bool stop_requested = false;
  std::string
      non_finite_tensor;  // if the gradient was not finite: the last tensor where it was not
  int64_t passes = 0;     // over the blocks
};

enum class Mode : uint8_t {
  kTraining,
  kFrozen,  // no gradients and no optimizer
};

// One rank's part of a model. The settings are those of `zerotrain train` that shape the engine:
// the stage, precision, offload, optimizer, schedule and accumulation. Several engines can share a
// world.
//
// An engine belongs to the thread that made it, whose CPU threads and cores it sets as --threads
// says. On a GPU it makes that card current, computes on the stream that is current then, and has
// LibTorch's 16-bit products sum in fp32.
// Construction and every non-const method are collective; a rank with nothing to do passes an empty
// batch. Batches are moved to the device, and their floating-point inputs cast to its precision.
// Misuse and bad settings throw InputError, too little memory CapacityError, and a long run of
// gradients that are not finite DivergenceError. After any but the first, only destroy it.
class Engine {
 public:
  // The language model that the settings' "model" flag names, with any tensor parallelism and LoRA.
  // It takes the batches of tokens.h.
  Engine(World& world, const Settings& settings, Mode mode = Mode::kTraining);
  // One's own blocks, from their initial values.
  Engine(World& world, Model blocks, const Settings& settings, Mode mode = Mode::kTraining);
  // As either of them (without blocks, the first), telling `observer` of its remarks and steps.
  Engine(World& world, Model blocks, const Settings& settings, Mode mode, Observer& observer);
  Engine(Engine&& other) noexcept;
  ~Engine();

  at::Device device() const;
  // The ranks of one replica split the model, and must be given the same batches.
  int replica() const;
  int replicas() const;
  int64_t steps_done() const;

  // The last block's outputs. Each call must be followed by `backward`, with a scalar loss that was
  // computed from them. The gradient is of the mean of the losses, over the replicas and the
  // config's gradient_accumulation_steps.
  Tensors forward(const Batch& batch);
  void backward(const at::Tensor& loss);
  // Updates the weights if that many micro-batches are done, and otherwise returns nothing.
  std::optional<StepResult> step();

  // A whole step, for a last block that sums the losses of its targets; it is the faster way. The
  // gradient is of the mean over all replicas' targets, of which these micro-batches have
  // `targets`. Every rank passes equally many micro-batches, at least one. A language model's are
  // merged into fewer passes, as --pass-tokens says.
  StepResult train(std::span<const Batch> micro_batches, int64_t targets);
  // That mean, with no gradients.
  double evaluate(std::span<const Batch> micro_batches, int64_t targets);
  // The last block's outputs, with no gradients.
  Tensors infer(const Batch& batch);

  // The tensors by their names, as they are exported.
  std::map<std::string, Shape> shapes() const;
  // A copy of a whole tensor, in fp32 on the CPU, on every rank.
  at::Tensor parameter(const std::string& name);
  // The same of its gradient, unscaled and unclipped, between the last `backward` and `step`.
  at::Tensor gradient(const std::string& name);

  // Between steps. Writes `folder`/step-N, which loads on any layout, and returns that.
  std::filesystem::path save(const std::filesystem::path& folder);
  // From a checkpoint, or from the newest in a folder.
  void load(const std::filesystem::path& checkpoint);
  // A Hugging Face folder, a PEFT adapter, or for one's own blocks their model.safetensors. It
  // replaces a model of zerotrain's that is there, unless the engine was made from it, and leaves
  // other files beside that alone. It refuses a folder that holds only something else.
  void export_model(const std::filesystem::path& folder);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace zerotrain
