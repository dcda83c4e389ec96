#include "engine/engine_core.h"

#include <ATen/ops/full_like.h>
#include <c10/core/GradMode.h>

#include <cmath>

#include "core/regex.h"
#include "engine/kernel_choice.h"
#include "engine/tensor_probes.h"
#include "kernels/autograd.h"
#include "kernels/kernels.h"
#include "zero/quantized_load.h"

namespace zerotrain {
namespace {

constexpr int64_t kDoubleBytes = sizeof(double);

}  // namespace

EngineCore::EngineCore(Job& job, Device& device, std::shared_ptr<Mesh> mesh, Model model,
                       EngineOptions options, Log& log)
    : job_(job),
      device_(device),
      model_(std::move(model)),
      options_(std::move(options)),
      kernels_(choose_kernels(options_, device, job, log)),
      host_kernels_(options_.fused_kernels ? best_cpu_kernels().fused : reference_kernels()),
      shared_mesh_(std::move(mesh)),
      layout_(model_, options_.zero, mesh_.position()),
      memory_tracker_(device, log),
      copier_(layout_, memory_tracker_, options_.copy_handicap),
      weights_(layout_, memory_tracker_, copier_, mesh_, kernels_),
      gradients_(layout_, memory_tracker_, copier_, mesh_, kernels_, host_kernels_),
      optimizer_(layout_, memory_tracker_, copier_,
                 options_.zero.offloads_optimizer() ? host_kernels_ : kernels_, weights_,
                 gradients_, options_.seed),
      walker_(model_, layout_, memory_tracker_, weights_, gradients_, options_.recompute),
      scaler_(options_.loss_scale),
      reports_(memory_tracker_.allocate(
          {.count = job.size() * int64_t{sizeof(Report)} / kDoubleBytes, .dtype = DType::kFp64})),
      reports_on_host_(memory_tracker_.allocate(
          {.count = reports_.size(), .dtype = DType::kFp64, .place = {Memory::kHost}})),
      accumulators_(
          memory_tracker_.allocate({.count = options_.accumulators, .dtype = DType::kFp64})),
      accumulators_on_host_(memory_tracker_.allocate(
          {.count = options_.accumulators, .dtype = DType::kFp64, .place = {Memory::kHost}})) {}

EngineCore::~EngineCore() {
  // After an error, collectives in flight may never be answered, and freeing memory waits for them.
  if (std::uncaught_exceptions() > exceptions_in_flight_) job_.cancel();
}

void EngineCore::load(StateKind kind, const SliceSource& source) {
  fill_shards(optimizer_.local_shards(kind), with_progress(source, job_), memory_tracker_);
  if (kind != StateKind::kWeights) return;
  for (int g = 0; g < std::ssize(layout_.groups); ++g) {
    if (layout_.groups[g].packing)
      fill_quantized(layout_.groups[g], weights_.stored(g), with_progress(source, job_),
                     memory_tracker_);
  }
  optimizer_.publish_weights();
}

void EngineCore::explaining_memory(const std::function<void()>& run) const {
  try {
    run();
  } catch (const c10::OutOfMemoryError& error) {
    // Only the requested size is taken from LibTorch's long message.
    const std::string text = error.what_without_backtrace();
    const std::optional<Range> size = Regex(R"((?<=allocate )[\d.]+ \w+)", "").find_nonempty(text);
    throw memory_tracker_.out_of_memory(
        size ? text.substr(size->begin, size->size()) + " more of activations" : "the activations");
  } catch (const std::bad_alloc&) {
    throw memory_tracker_.out_of_memory("working space on the host");
  }
}

EngineProgress EngineCore::progress() const {
  return {.step = step_,
          .updates = updates_,
          .loss_scaler = scaler_.state(),
          .optimizer = options_.optimizer.name(),
          .dtype = options_.zero.dtype,
          .head_rows = options_.head_rows > 0 ? std::optional(options_.head_rows) : std::nullopt,
          .attention = kernels_.cudnn.any() ? AttentionChoice::kCudnn : AttentionChoice::kFlash};
}

void EngineCore::restore(const EngineProgress& progress) {
  step_ = progress.step;
  updates_ = progress.updates;
  scaler_.restore(progress.loss_scaler);
}

Batch EngineCore::on_device(const Batch& batch) const {
  Batch moved = batch;
  for (Tensors* tensors : {&moved.inputs, &moved.targets}) {
    for (at::Tensor& tensor : *tensors) {
      if (tensor.defined()) tensor = sent_to(device_.aten(), tensor);
    }
  }
  for (at::Tensor& input : moved.inputs) {
    if (input.defined() && input.is_floating_point())
      input = input.to(scalar_type(options_.zero.dtype));
  }
  return moved;
}

BlockContext EngineCore::context_for(const Batch& batch, const Batch& given,
                                     std::optional<double> loss_weight, bool keeps_metrics) {
  job_.advance();
  const bool keeps_accumulators =
      keeps_metrics && options_.accumulators > 0 && mesh_.position().tensor.rank == 0;
  const EngineContext engine{
      .kernels = kernels_,
      .mesh = mesh_,
      .loss_weight = loss_weight.value_or(1),
      .dropout_key = KeyedRandom(options_.seed).with("dropout").bits(step_),
      .head_rows = options_.head_rows,
      .has_backward = loss_weight.has_value(),
      .recompute_elementwise = options_.recompute == Recompute::kElementwise,
      .recompute_block = options_.recompute >= Recompute::kBlock,
      .given = given,
      .accumulators = keeps_accumulators ? accumulators_.tensor() : at::Tensor()};
  return {batch, loss_weight && options_.dropout, std::make_shared<EngineContext>(engine)};
}

void EngineCore::with_tiles(const Pass& pass, std::optional<double> loss_weight, bool keeps_metrics,
                            const std::function<void(Tiles)>& walk) {
  explaining_memory([&] {
    Pass moved = pass;
    std::vector<BlockContext> tiles;
    for (Batch& batch : moved) {
      const Batch given = std::exchange(batch, on_device(batch));
      tiles.push_back(context_for(batch, given, loss_weight, keeps_metrics));
    }
    walk(tiles);
  });
}

KeyedRandom EngineCore::rounding_of(int64_t micro_batch) const {
  return KeyedRandom(options_.seed).with("sums").with(step_).with(job_.rank()).with(micro_batch);
}

// A bf16 sum is left to the matmuls only where they round it better than the kernel that adds. They
// would round it for every tile and chunk. And all elements share a pass's random factor, so over
// many passes their errors would change the gradient's length.
std::optional<SumScales> EngineCore::scales_in_matmul(int64_t index, int64_t count) const {
  constexpr int64_t kMostPassesInBf16 = 64;
  if (!kernels_.pass_sums) return std::nullopt;
  const DType sum = options_.zero.sum_dtype();
  if (sum == DType::kFp32) return SumScales{.before = index == 0 ? 0.0 : 1.0};
  if (sum != DType::kBf16 || options_.recompute >= Recompute::kBlock || count > kMostPassesInBf16)
    return std::nullopt;
  const auto after = [&](int64_t pass) {
    return pass + 1 == count ? 1 : 1 + rounding_of(pass).with("scale").uniform(0);
  };
  return SumScales{index == 0 ? 0 : after(index - 1), after(index)};
}

MicroStep EngineCore::micro_step(int64_t index, int64_t count) const {
  return {index == 0, index + 1 == count, rounding_of(index), scales_in_matmul(index, count)};
}

// A caller may pass more micro-batches than the config announced.
void EngineCore::begin_accumulating() {
  walker_.attach_gradients(false);
  gradients_.release();
  options_.zero.accumulates = true;
  layout_ = Layout(model_, options_.zero, mesh_.position());
  gradients_.allocate(memory_tracker_);
  walker_.attach_gradients(true);
}

Buffer EngineCore::report_field(size_t byte_offset) const {
  const auto index =
      static_cast<int64_t>(job_.rank() * sizeof(Report) + byte_offset) / kDoubleBytes;
  return reports_.slice({index, index + 1});
}

void EngineCore::add_loss(const at::Tensor& loss) {
  if (mesh_.position().leads())
    device_.compute().add(report_field(offsetof(Report, loss)), Buffer(loss));
}

// The accumulators reach the host before the reports do, so they need no wait of their own.
void EngineCore::reduce_accumulators() {
  if (options_.accumulators == 0) return;
  device_.compute().submit({"mark"}, {.writes = {accumulators_}}, [] {});
  mesh_.world().all_reduce(accumulators_);
  device_.stream(Lane::kDirectCopy).copy(accumulators_on_host_, accumulators_);
  device_.compute().fill(accumulators_, 0);
}

std::span<const double> EngineCore::accumulators() const {
  if (options_.accumulators == 0) return {};
  accumulators_on_host_.wait();
  return {accumulators_on_host_.tensor().data_ptr<double>(),
          static_cast<size_t>(options_.accumulators)};
}

// The deferral lasts until the reports are exchanged. It is off where blocks issue collectives of
// their own.
void EngineCore::defer_out_of_memory() {
  if (job_.size() > 1 && mesh_.position().grid() == Grid()) walker_.defer_out_of_memory();
}

void EngineCore::abandon_step(const std::exception_ptr& own_error) {
  std::string message;
  try {
    if (own_error) explaining_memory([&] { std::rethrow_exception(own_error); });
  } catch (const CapacityError& error) {
    message = formatted("rank {}: {}", job_.rank(), error.what());
  }
  throw StepAbandoned("{}", std::ranges::max(job_.exchange(message)));
}

// This is the engine's only wait for the device in a step. Offload and some MoE matmuls add waits
// of their own.
EngineCore::Report EngineCore::exchange_reports(bool request_stop) {
  Stream& compute = device_.compute();
  compute.fill(report_field(offsetof(Report, peak_memory_bytes)),
               static_cast<double>(memory_tracker_.peak_device_bytes()));
  compute.fill(report_field(offsetof(Report, peak_reserved_bytes)),
               static_cast<double>(device_.peak_bytes()));
  compute.fill(report_field(offsetof(Report, stop_requested)), request_stop ? 1 : 0);
  compute.fill(report_field(offsetof(Report, issue_order)), mesh_.issue_order().fingerprint());
  const std::exception_ptr out_of_memory = walker_.end_deferring();
  if (out_of_memory) compute.fill(report_field(offsetof(Report, out_of_memory)), 1);
  mesh_.world().all_gather(reports_,
                           reports_.slice(even_share(reports_.size(), job_.size(), job_.rank())));
  device_.stream(Lane::kDirectCopy).copy(reports_on_host_, reports_);
  compute.fill(reports_, 0);
  reports_on_host_.wait();

  const std::span reports(static_cast<const Report*>(reports_on_host_.tensor().data_ptr()),
                          job_.size());
  Report total;
  for (const Report& report : reports) {
    total.squared_norm += report.squared_norm;
    total.loss += report.loss;
    total.peak_memory_bytes = std::max(total.peak_memory_bytes, report.peak_memory_bytes);
    total.peak_reserved_bytes = std::max(total.peak_reserved_bytes, report.peak_reserved_bytes);
    total.stop_requested += report.stop_requested;
    total.out_of_memory += report.out_of_memory;
  }
  if (total.out_of_memory > 0) abandon_step(out_of_memory);
  // Tensor-parallel ranks may have different numbers of buckets, so compare across replicas.
  if (reports[job_.rank()].issue_order != reports[mesh_.position().tensor.rank].issue_order) {
    throw Error("the ranks issued their collectives in different orders, which can deadlock NCCL");
  }
  return total;
}

void EngineCore::finish_gradients() {
  gradients_.finish(report_field(offsetof(Report, squared_norm)));
}

StepResult EngineCore::step(std::span<const Pass> passes, int64_t targets, bool request_stop,
                            const PassCompletion& complete) {
  ZEROTRAIN_ASSERT(options_.zero.training && !passes.empty());
  const double loss_weight = scaler_.scale() / static_cast<double>(std::max<int64_t>(targets, 1));
  passes_ = std::ssize(passes);
  if (passes_ > 1 && !options_.zero.accumulates) begin_accumulating();
  defer_out_of_memory();
  for (int64_t i = 0; i < passes_; ++i) {
    with_tiles(complete ? complete(passes[i]) : passes[i], loss_weight,
               options_.accumulates_in_training, [&](Tiles tiles) {
                 for (const at::Tensor& loss : walker_.train(tiles, micro_step(i, passes_)))
                   add_loss(loss);
               });
  }
  explaining_memory([&] { finish_gradients(); });
  return update(targets, request_stop);
}

Tensors EngineCore::forward(const Batch& batch) {
  ZEROTRAIN_ASSERT(options_.zero.training && !pending_);
  explaining_memory([&] {
    auto moved = std::make_unique<const Batch>(on_device(batch));
    const BlockContext context = context_for(*moved, batch, 1, options_.accumulates_in_training);
    pending_ = std::make_unique<Pending>(Pending{std::move(moved), context});
    for (const at::Tensor& output : walker_.begin(pending_->context))
      pending_->outputs.push_back(output.defined() && output.is_floating_point()
                                      ? output.detach().requires_grad_()
                                      : output);
  });
  return pending_->outputs;
}

void EngineCore::backward(const at::Tensor& loss, int64_t loss_denominator, int64_t micro_batch,
                          int64_t micro_batches) {
  const std::unique_ptr<Pending> pending = std::move(pending_);
  ZEROTRAIN_ASSERT(pending);
  passes_ = micro_batches;
  explaining_memory([&] {
    const c10::AutoGradMode with_gradients(true);
    run_backward({loss},
                 {at::full_like(loss, scaler_.scale() / static_cast<double>(loss_denominator))});
    Tensors gradients;
    for (const at::Tensor& output : pending->outputs)
      gradients.push_back(output.defined() ? output.grad() : output);
    // A head that returns its loss works out its gradients in forward, so it must know this factor.
    if (gradients.size() == 1 && pending->outputs[0].defined() && pending->outputs[0].dim() == 0) {
      auto weighted = std::make_shared<EngineContext>(*pending->context.engine);
      weighted->loss_weight = gradients[0].defined() ? gradients[0].item<double>() : 0;
      pending->context.engine = std::move(weighted);
    }
    walker_.finish(pending->context, gradients, micro_step(micro_batch, micro_batches));
    add_loss(loss.detach().to(device_.aten()));
    if (micro_batch + 1 == micro_batches) finish_gradients();
  });
}

StepResult EngineCore::update(int64_t loss_denominator, bool request_stop) {
  if (options_.accumulates_in_training) reduce_accumulators();
  const Report total = exchange_reports(request_stop);
  OptimizerOptions optimizer = options_.optimizer;
  if (options_.schedule) options_.schedule(updates_, optimizer);
  const double norm = std::sqrt(total.squared_norm) / scaler_.scale();
  StepResult result{
      .step = ++step_,
      .loss = total.loss / static_cast<double>(std::max<int64_t>(loss_denominator, 1)),
      .gradient_norm = norm,
      .learning_rate = optimizer.learning_rate,
      .loss_scale = scaler_.scale(),
      .skipped = !std::isfinite(norm) || loss_denominator == 0,
      .peak_memory_bytes = static_cast<int64_t>(total.peak_memory_bytes),
      .peak_reserved_bytes = static_cast<int64_t>(total.peak_reserved_bytes),
      .stop_requested = total.stop_requested > 0,
      .passes = passes_};
  if (!std::isfinite(norm)) handle_non_finite(result);
  if (result.skipped) return result;

  const double limit = options_.max_gradient_norm;
  const double clip = limit > 0 ? std::max(1.0, (norm + 1e-6) / limit) : 1;
  optimizer_.update(optimizer, ++updates_, 1 / (result.loss_scale * clip));
  scaler_.update(/*overflowed=*/false);
  non_finite_steps_ = 0;
  return result;
}

void EngineCore::handle_non_finite(StepResult& result) {
  result.non_finite_tensor = last_non_finite_gradient(layout_, optimizer_, memory_tracker_, job_);
  const std::string last = formatted("In step {}, {}", result.step, describe_non_finite(result));
  try {
    scaler_.update(/*overflowed=*/true);
  } catch (const DivergenceError& error) {
    throw DivergenceError("{}. {}", error.what(), last);
  }
  // A dynamic loss scale may need many overflows to come down far enough, so it gets more steps.
  if (++non_finite_steps_ < (options_.loss_scale.dynamic ? 100 : 10)) return;
  throw DivergenceError(
      "{} steps in a row were skipped. {}. Check the weights and the data; or lower the learning "
      "rate{}, and go on from an earlier checkpoint",
      non_finite_steps_, last, options_.zero.dtype == DType::kFp16 ? " or train in bf16" : "");
}

at::Tensor EngineCore::unsharded_weights(const TensorSpec& tensor) {
  const std::vector<int> groups = groups_holding(layout_, tensor.name);
  if (layout_.groups[groups.front()].packing)
    throw InputError("{} is kept in 4 bits, and cannot be read back", tensor.name);
  std::vector<LocalShard> local_shards;
  for (const int group : groups)
    std::ranges::move(optimizer_.unique_weights(group), std::back_inserter(local_shards));
  return gather_tensor(tensor, std::move(local_shards), memory_tracker_, mesh_.world());
}

at::Tensor EngineCore::unsharded_gradient(const TensorSpec& tensor) {
  if (!tensor.trainable) throw InputError("{} is frozen, and has no gradient", tensor.name);
  std::vector<LocalShard> local_shards;
  for (const int group : groups_holding(layout_, tensor.name))
    std::ranges::move(optimizer_.unique_gradients(group), std::back_inserter(local_shards));
  return gather_tensor(tensor, std::move(local_shards), memory_tracker_, mesh_.world())
      .div_(scaler_.scale());
}

double EngineCore::evaluate(std::span<const Pass> passes, const PassCompletion& complete) {
  defer_out_of_memory();
  for (const Pass& pass : passes) {
    with_tiles(complete ? complete(pass) : pass, std::nullopt, /*keeps_metrics=*/true,
               [&](Tiles tiles) {
                 for (const Tensors& outputs : walker_.infer(tiles))
                   add_loss(summed_loss_in(outputs));
               });
  }
  reduce_accumulators();
  return exchange_reports(/*request_stop=*/false).loss;
}

std::vector<Tensors> EngineCore::infer(const Pass& pass) {
  std::vector<Tensors> outputs;
  with_tiles(pass, std::nullopt, /*keeps_metrics=*/false,
             [&](Tiles tiles) { outputs = walker_.infer(tiles); });
  return outputs;
}

Tensors EngineCore::infer(HeldBlocks& blocks, const Batch& batch, const CachedPass& pass,
                          Tensors inputs) {
  job_.advance();
  const EngineContext engine{.kernels = kernels_, .mesh = mesh_, .cached = &pass};
  explaining_memory([&] {
    inputs =
        blocks.forward(std::move(inputs), {batch, false, std::make_shared<EngineContext>(engine)});
  });
  return inputs;
}

std::string describe_non_finite(const StepResult& result) {
  return formatted("the loss was {:.4g} and {}", result.loss,
                   result.non_finite_tensor.empty()
                       ? "the gradient's norm overflowed"
                       : formatted("the gradient of {} was not finite", result.non_finite_tensor));
}

}  // namespace zerotrain
