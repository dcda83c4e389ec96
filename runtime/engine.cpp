#include "runtime/engine.h"

#include <cmath>

#include "checkpoint/quantized_load.h"
#include "core/regex.h"
#include "kernels/kernels.h"

namespace zerotrain {
namespace {

constexpr int64_t kDoubleBytes = sizeof(double);

}  // namespace

Engine::Engine(Job& job, Device& device, Model model, EngineOptions options, Log& log)
    : job_(job),
      device_(device),
      model_(std::move(model)),
      options_(std::move(options)),
      kernels_(options_.fused_kernels ? kernels_for(device, log) : twin_kernels()),
      host_kernels_(options_.fused_kernels ? best_cpu_kernels().fused : twin_kernels()),
      mesh_(job, device, options_.tensor_size, options_.backend),
      layout_(model_, options_.zero, mesh_.position().data_rank, mesh_.position().data_size),
      ledger_(device, log),
      courier_(layout_, ledger_, options_.copy_handicap),
      weights_(layout_, ledger_, courier_, mesh_.gather(), kernels_),
      gradients_(layout_, ledger_, courier_, mesh_, kernels_, host_kernels_),
      optimizer_(layout_, ledger_, courier_,
                 options_.zero.offloads_optimizer() ? host_kernels_ : kernels_, weights_,
                 gradients_, options_.seed),
      walker_(model_, layout_, ledger_, weights_, gradients_, options_.recompute),
      scaler_(options_.loss_scale),
      reports_(ledger_.allocate(
          {.count = job.size() * int64_t{sizeof(Report)} / kDoubleBytes, .dtype = DType::kFp64})),
      reports_on_host_(ledger_.allocate(
          {.count = reports_.size(), .dtype = DType::kFp64, .place = {Memory::kHost}})) {}

Engine::~Engine() {
  // After an error, collectives in flight may never be answered, and freeing memory waits for them.
  if (std::uncaught_exceptions() > exceptions_in_flight_) job_.cancel();
}

void Engine::load(StateKind kind, const SliceSource& source) {
  fill_holdings(optimizer_.holdings(kind), source, ledger_);
  if (kind != StateKind::kWeights) return;
  for (int g = 0; g < std::ssize(layout_.groups); ++g) {
    if (layout_.groups[g].packing)
      fill_quantized(layout_.groups[g], weights_.stored(g), source, ledger_);
  }
  optimizer_.publish_weights();
}

void Engine::explaining_memory(const std::function<void()>& run) const {
  try {
    run();
  } catch (const c10::OutOfMemoryError& error) {
    // Of LibTorch's long message, only the size is of use here.
    const std::string text = error.what_without_backtrace();
    const std::optional<Range> size = Regex(R"((?<=allocate )[\d.]+ \w+)", "").find_nonempty(text);
    throw ledger_.out_of_memory(formatted(
        "{} of activations", size ? text.substr(size->begin, size->size()) + " more" : "all"));
  } catch (const std::bad_alloc&) {
    throw ledger_.out_of_memory("working space on the host");
  }
}

void Engine::restore(const EngineProgress& progress) {
  step_ = progress.step;
  updates_ = progress.updates;
  scaler_.restore(progress.loss_scaler);
}

Batch Engine::on_device(const Batch& batch) const {
  Batch moved = batch;
  for (Tensors* tensors : {&moved.inputs, &moved.targets}) {
    for (at::Tensor& tensor : *tensors) {
      if (tensor.defined()) tensor = device_.receive(tensor);
    }
  }
  return moved;
}

Buffer Engine::report_field(size_t byte_offset) const {
  const auto index =
      static_cast<int64_t>(job_.rank() * sizeof(Report) + byte_offset) / kDoubleBytes;
  return reports_.slice({index, index + 1});
}

// The ranks of a tensor-parallel group all compute the same loss.
void Engine::add_loss(const at::Tensor& loss) {
  if (mesh_.position().tensor_rank == 0)
    device_.compute().add(report_field(offsetof(Report, loss)), Buffer(loss));
}

// The one place in a step where the host waits for the device.
Engine::Report Engine::exchange_reports(bool request_stop) {
  Stream& compute = device_.compute();
  compute.fill(report_field(offsetof(Report, peak_memory_bytes)),
               static_cast<double>(ledger_.peak_device_bytes()));
  compute.fill(report_field(offsetof(Report, peak_reserved_bytes)),
               static_cast<double>(device_.peak_bytes()));
  compute.fill(report_field(offsetof(Report, stop_requested)), request_stop ? 1 : 0);
  compute.fill(report_field(offsetof(Report, issue_order)), mesh_.issue_order().fingerprint());
  mesh_.world().all_gather(reports_,
                           reports_.slice(even_share(reports_.size(), job_.size(), job_.rank())));
  device_.copy(reports_on_host_, reports_);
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
  }
  // Tensor-parallel ranks may have different numbers of stripes, so compare across replicas.
  if (reports[job_.rank()].issue_order != reports[mesh_.position().tensor_rank].issue_order) {
    throw Error("the ranks issued their collectives in different orders, which can deadlock NCCL");
  }
  return total;
}

StepResult Engine::step(std::span<const Batch> micro_batches, int64_t targets, bool request_stop) {
  ZEROTRAIN_ASSERT(options_.zero.training && !micro_batches.empty());
  const double loss_scale = scaler_.scale();
  const auto target_count = static_cast<double>(std::max<int64_t>(targets, 1));
  explaining_memory([&] {
    for (size_t i = 0; i < micro_batches.size(); ++i) {
      const Batch batch = on_device(micro_batches[i]);
      const BlockContext context{batch, kernels_, mesh_.tensor(), loss_scale / target_count,
                                 options_.recompute == Recompute::kElementwise};
      add_loss(walker_.train(context, {.first = i == 0, .last = i + 1 == micro_batches.size()}));
    }
    gradients_.finish(report_field(offsetof(Report, squared_norm)));
  });
  const Report total = exchange_reports(request_stop);

  OptimizerOptions optimizer = options_.optimizer;
  if (options_.schedule) options_.schedule(updates_, optimizer);
  const double norm = std::sqrt(total.squared_norm) / loss_scale;
  const bool skipped = !std::isfinite(norm) || targets == 0;
  if (!skipped) {
    const double limit = options_.max_gradient_norm;
    const double clip = limit > 0 ? std::max(1.0, (norm + 1e-6) / limit) : 1;
    optimizer_.update(optimizer, ++updates_, 1 / (loss_scale * clip));
  }
  if (targets > 0) scaler_.update(!std::isfinite(norm));
  return {.step = ++step_,
          .loss = total.loss / target_count,
          .gradient_norm = norm,
          .learning_rate = optimizer.learning_rate,
          .loss_scale = loss_scale,
          .skipped = skipped,
          .peak_memory_bytes = static_cast<int64_t>(total.peak_memory_bytes),
          .peak_reserved_bytes = static_cast<int64_t>(total.peak_reserved_bytes),
          .stop_requested = total.stop_requested > 0};
}

double Engine::evaluate(std::span<const Batch> micro_batches) {
  for (const Batch& batch : micro_batches) add_loss(infer(batch).at(0));
  return exchange_reports(/*request_stop=*/false).loss;
}

Tensors Engine::infer(const Batch& batch) {
  Tensors outputs;
  explaining_memory([&] { outputs = walker_.infer({on_device(batch), kernels_, mesh_.tensor()}); });
  return outputs;
}

}  // namespace zerotrain
