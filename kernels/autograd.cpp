#include "kernels/autograd.h"

#include <ATen/ops/zeros_like.h>
#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "core/error.h"

namespace zerotrain {
namespace {

using torch::autograd::AutogradContext;

struct SavedBackward final : torch::CustomClassHolder {
  Backward backward;
  std::vector<bool> input_defined;
};

struct Operation : torch::autograd::Function<Operation> {
  static Tensors forward(AutogradContext* context, at::TensorList /*defined_inputs*/,
                         const std::function<Recorded()>* run,
                         const c10::intrusive_ptr<SavedBackward>* saved) {
    Recorded recorded = (*run)();
    (*saved)->backward = std::move(recorded.backward);
    context->saved_data["backward"] = c10::IValue::make_capsule(*saved);
    context->set_materialize_grads(false);
    return std::move(recorded.outputs);
  }

  static Tensors backward(AutogradContext* context, const Tensors& output_gradients) {
    const auto capsule = context->saved_data["backward"].toCapsule();
    auto& saved = dynamic_cast<SavedBackward&>(*capsule);
    // What the closure captured is freed as soon as it has run.
    const Backward run = std::exchange(saved.backward, nullptr);
    Tensors gradients;
    if (std::ranges::any_of(output_gradients, &at::Tensor::defined))
      gradients = run(output_gradients);
    gradients.resize(saved.input_defined.size());

    Tensors of_arguments;
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (saved.input_defined[i]) of_arguments.push_back(std::move(gradients[i]));
    }
    of_arguments.resize(of_arguments.size() + 2);  // for `run` and `saved`
    return of_arguments;
  }
};

thread_local Tensors* unzeroed_gradients = nullptr;

at::Tensor rows_of(const at::Tensor& matrix, Range rows) {
  return matrix.narrow(0, rows.begin, rows.size());
}

}  // namespace

Tensors record(const Tensors& inputs, const std::function<Recorded()>& forward) {
  if (std::ranges::none_of(inputs, wants_gradient)) return forward().outputs;
  const auto saved = c10::make_intrusive<SavedBackward>();
  Tensors defined_inputs;
  for (const at::Tensor& input : inputs) {
    saved->input_defined.push_back(input.defined());
    if (input.defined()) defined_inputs.push_back(input);
  }
  return Operation::apply(at::TensorList(defined_inputs), &forward, &saved);
}

Tensors recomputed(const Tensors& inputs, const std::function<Tensors(const Tensors&)>& function) {
  const auto backward = [=](const Tensors& gradients) {
    const c10::AutoGradMode with_gradients(true);
    Tensors leaves;
    for (const at::Tensor& input : inputs)
      leaves.push_back(input.defined() ? input.detach().requires_grad_() : input);
    run_backward(function(leaves), gradients);
    for (at::Tensor& leaf : leaves) leaf = leaf.defined() ? leaf.grad() : leaf;
    return leaves;
  };
  return record(inputs, [&]() -> Recorded { return {function(inputs), backward}; });
}

at::Tensor recomputed_in_chunks(const Tensors& inputs, const RowWise& work) {
  const auto visit_chunks = [inputs, chunks = work.chunks](const auto& visit) {
    for (size_t chunk = 0; chunk < chunks.size(); ++chunk) {
      const Range rows = chunks[chunk];
      Tensors leaves;
      for (const at::Tensor& input : inputs) {
        leaves.push_back(input.defined()
                             ? rows_of(input.detach(), rows).requires_grad_(input.requires_grad())
                             : input);
      }
      visit(leaves, chunk, rows);
    }
  };
  const auto backward = [=](const Tensors& gradients) {
    const c10::AutoGradMode with_gradients(true);
    Tensors d_inputs(inputs.size());
    visit_chunks([&](const Tensors& leaves, size_t chunk, Range rows) {
      run_backward({work.function(leaves, chunk)}, {rows_of(gradients[0], rows)});
      for (size_t i = 0; i < leaves.size(); ++i) {
        if (!leaves[i].defined() || !leaves[i].grad().defined()) continue;
        if (!d_inputs[i].defined()) d_inputs[i] = inputs[i].new_empty(inputs[i].sizes());
        rows_of(d_inputs[i], rows).copy_(leaves[i].grad());
      }
    });
    return d_inputs;
  };
  Tensors all = inputs;
  std::ranges::copy(work.weights, std::back_inserter(all));
  return record(all, [&]() -> Recorded {
    const at::Tensor out = inputs[0].new_empty(inputs[0].sizes());
    if (!work.values_unread) {
      const c10::NoGradGuard no_gradients;
      visit_chunks([&](const Tensors& leaves, size_t chunk, Range rows) {
        rows_of(out, rows).copy_(work.function(leaves, chunk));
      });
    }
    return {{out}, backward};
  })[0];
}

bool wants_gradient(const at::Tensor& tensor) {
  return c10::GradMode::is_enabled() && tensor.defined() && tensor.requires_grad();
}

at::Tensor gradient_buffer_of(const at::Tensor& weight) {
  if (!wants_gradient(weight)) return {};
  ZEROTRAIN_ASSERT(weight.is_leaf());
  if (!weight.grad().defined()) weight.mutable_grad() = at::zeros_like(weight);
  return weight.grad();
}

UnzeroedGradients::UnzeroedGradients(Tensors gradient_buffers)
    : gradient_buffers_(std::move(gradient_buffers)) {
  unzeroed_gradients = &gradient_buffers_;
}

UnzeroedGradients::~UnzeroedGradients() { unzeroed_gradients = nullptr; }

void UnzeroedGradients::zero_the_unclaimed() {
  for (const at::Tensor& gradient_buffer : std::exchange(gradient_buffers_, {}))
    gradient_buffer.zero_();
}

bool claim_if_unzeroed(const at::Tensor& gradient_buffer) {
  return unzeroed_gradients != nullptr &&
         std::erase_if(*unzeroed_gradients,
                       [&](const at::Tensor& one) { return one.is_same(gradient_buffer); }) > 0;
}

void run_backward(const Tensors& outputs, const Tensors& output_gradients) {
  Tensors roots;
  Tensors seeds;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (wants_gradient(outputs[i]) && output_gradients.at(i).defined()) {
      roots.push_back(outputs[i]);
      seeds.push_back(output_gradients[i]);
    }
  }
  if (roots.empty()) return;
  // Backward issues collectives, and one thread must issue them all.
  c10::AutogradState& state = c10::AutogradState::get_tls_state();
  const auto restore = c10::make_scope_exit([&, before = state] { state = before; });
  state.set_multithreading_enabled(false);
  torch::autograd::backward(roots, seeds);
}

}  // namespace zerotrain
