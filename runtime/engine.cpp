#include "runtime/engine.h"

#include <cmath>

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
      mesh_(job, device, options_.tensor_size, options_.backend),
      layout_(model_, options_.zero, mesh_.position().data_rank, mesh_.position().data_size),
      ledger_(device),
      weights_(layout_, ledger_, mesh_.gather()),
      gradients_(layout_, ledger_, mesh_),
      optimizer_(layout_, ledger_, kernels_, weights_, gradients_),
      walker_(model_, layout_, device.compute(), weights_, gradients_, options_.recompute),
      scaler_(options_.loss_scale),
      reports_(ledger_.allocate(Category::kStaging,
                                job.size() * int64_t{sizeof(Report)} / kDoubleBytes, DType::kFp64)),
      reports_on_host_(
          ledger_.allocate(Category::kStaging, reports_.size(), DType::kFp64, Memory::kPinned)) {}

Engine::~Engine() {
  // After an error, collectives in flight may never be answered, and freeing memory waits for them.
  if (std::uncaught_exceptions() > exceptions_in_flight_) job_.cancel();
}

void Engine::load(StateKind kind, const SliceSource& source) {
  fill_holdings(optimizer_.holdings(kind), source, ledger_);
  if (kind == StateKind::kWeights) optimizer_.publish_weights();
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
      if (tensor.defined())
        tensor = tensor.to(device_.aten(), tensor.scalar_type(), /*non_blocking=*/true);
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
  compute.fill(report_field(offsetof(Report, stop_requested)), request_stop ? 1 : 0);
  compute.fill(report_field(offsetof(Report, issue_order)), mesh_.issue_order().fingerprint());
  mesh_.world().all_gather(reports_,
                           reports_.slice(even_share(reports_.size(), job_.size(), job_.rank())));
  compute.copy(reports_on_host_, reports_);
  compute.fill(reports_, 0);
  reports_on_host_.wait();

  const std::span reports(static_cast<const Report*>(reports_on_host_.tensor().data_ptr()),
                          job_.size());
  Report total;
  for (const Report& report : reports) {
    total.squared_norm += report.squared_norm;
    total.loss += report.loss;
    total.peak_memory_bytes = std::max(total.peak_memory_bytes, report.peak_memory_bytes);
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
  for (size_t i = 0; i < micro_batches.size(); ++i) {
    const Batch batch = on_device(micro_batches[i]);
    add_loss(walker_.train({batch, kernels_, mesh_.tensor(), loss_scale / target_count},
                           {.first = i == 0, .last = i + 1 == micro_batches.size()}));
  }
  gradients_.reconcile_replicas();
  optimizer_.add_squared_norm(report_field(offsetof(Report, squared_norm)));
  const Report total = exchange_reports(request_stop);

  AdamOptions adam = options_.adam;
  if (options_.schedule) options_.schedule(updates_, adam);
  const double norm = std::sqrt(total.squared_norm) / loss_scale;
  const bool skipped = !std::isfinite(norm) || targets == 0;
  if (!skipped) {
    const double limit = options_.max_gradient_norm;
    const double clip = limit > 0 ? std::max(1.0, (norm + 1e-6) / limit) : 1;
    optimizer_.update(adam, ++updates_, 1 / (loss_scale * clip));
  }
  if (targets > 0) scaler_.update(!std::isfinite(norm));
  return {.step = ++step_,
          .loss = total.loss / target_count,
          .gradient_norm = norm,
          .learning_rate = adam.learning_rate,
          .loss_scale = loss_scale,
          .skipped = skipped,
          .peak_memory_bytes = static_cast<int64_t>(total.peak_memory_bytes),
          .stop_requested = total.stop_requested > 0};
}

double Engine::evaluate(std::span<const Batch> micro_batches) {
  for (const Batch& batch : micro_batches) add_loss(infer(batch).at(0));
  return exchange_reports(/*request_stop=*/false).loss;
}

Tensors Engine::infer(const Batch& batch) {
  return walker_.infer({on_device(batch), kernels_, mesh_.tensor()});
}

}  // namespace zerotrain
