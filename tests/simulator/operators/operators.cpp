// Wraps the CUDA operators of the real LibTorch. Each one's host code runs, so its checks,
// allocations and launches are its own. If it launched anything, its CPU kernel gives the values.
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/ScopeExit.h>

#include <set>

#include "tests/simulator/clock/timeline.h"
#include "tests/simulator/gpu/memory.h"
#include "tests/simulator/gpu/work.h"
#include "tests/simulator/operators/call.h"

namespace simulator {
namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using Values = std::vector<IValue>;

std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> tensors;
  for (const IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) tensors.push_back(value.toTensor());
    if (value.isList())
      std::ranges::move(tensors_in(value.toListRef()), std::back_inserter(tensors));
  }
  return tensors;
}

IValue with_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isList()) return value;
  const c10::impl::GenericList list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, with_tensors(list.get(i), change));
  return list;
}

Tensor on_host(const Tensor& tensor) {
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), tensor.scalar_type());
  if (!is_simulated(tensor.const_data_ptr())) return tensor;
  return at::from_blob(bytes_at(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(),
                       tensor.scalar_type());
}

Values on_host(const Values& values) {
  Values moved;
  for (const IValue& value : values) {
    moved.push_back(value.isDevice() ? IValue(at::Device(at::kCPU))
                    : value.isGenerator()
                        ? IValue()
                        : with_tensors(value, [](auto& t) { return on_host(t); }));
  }
  return moved;
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

// The region runs from the tensor's first element to its last, gaps included.
Region region_of(const Tensor& tensor, bool written) {
  if (tensor.numel() == 0 || !tensor.is_cuda()) return {};
  int64_t elements = 1;
  for (int64_t d = 0; d < tensor.dim(); ++d) elements += (tensor.size(d) - 1) * tensor.stride(d);
  return {tensor.const_data_ptr(), static_cast<size_t>(elements * tensor.element_size()), written};
}

struct Accesses {
  Accesses(const c10::FunctionSchema& schema, const Values& arguments, const Values& results) {
    static const std::set<std::string> kOverwrite = {"aten::copy_", "aten::fill_", "aten::zero_"};
    static const std::set<std::string> kPickFromSelf = {"aten::gather", "aten::index",
                                                        "aten::index_select"};
    for (size_t i = 0; i < results.size(); ++i) {
      if (schema.returns()[i].alias_info() == nullptr) add(results[i], true, 1);
    }
    const int64_t result_bytes = moved_bytes;
    for (size_t i = 0; i < arguments.size(); ++i) {
      const c10::Argument& argument = schema.arguments()[i];
      const bool updated =
          is_written(argument) && !argument.is_out() && !kOverwrite.contains(schema.name());
      add(arguments[i], is_written(argument), updated ? 2 : 1);
      if (i == 0 && result_bytes > 0 && kPickFromSelf.contains(schema.name()))
        moved_bytes = 2 * result_bytes;
    }
    // These touch only the rows of `self` that the index names.
    if (schema.name() == "aten::index_copy_" || schema.name() == "aten::index_fill_") {
      const Tensor& self = arguments[0].toTensor();
      const int64_t rows = std::max<int64_t>(self.size(arguments[1].toInt()), 1);
      written_elements = self.numel() / rows * arguments[2].toTensor().numel();
      moved_bytes = 2 * written_elements * self.element_size();
    }
  }

  void add(const IValue& value, bool written, int64_t times) {
    for (const Tensor& tensor : tensors_in(value)) {
      regions.push_back(region_of(tensor, written));
      moved_bytes += times * std::min<int64_t>(regions.back().bytes, tensor.nbytes());
      if (written) written_elements += tensor.numel();
    }
  }

  std::vector<Region> regions;
  int64_t moved_bytes = 0;
  int64_t written_elements = 0;
};

// A GPU's matmul sums in fp32 and rounds once, and a CPU's 16-bit one may be very slow.
Tensor widened(const Tensor& tensor) {
  return at::isReducedFloatingType(tensor.scalar_type()) ? tensor.to(at::kFloat) : tensor;
}

void copy_tensors(const IValue& targets, const IValue& sources) {
  const std::vector<Tensor> to = tensors_in(targets);
  const std::vector<Tensor> from = tensors_in(sources);
  for (size_t i = 0; i < to.size(); ++i) {
    if (!to[i].is_same(from.at(i))) to[i].copy_(from[i]);
  }
}

void compute_on_cpu(const c10::OperatorHandle& op, const Call& call, bool widens) {
  Values arguments = call.arguments;
  for (IValue& argument : arguments) {
    if (widens) argument = with_tensors(argument, widened);
  }
  Values stack = arguments;
  op.callBoxed(&stack);
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (is_written(call.schema.arguments()[i])) copy_tensors(call.arguments[i], arguments[i]);
  }
  for (size_t i = 0; i < stack.size(); ++i) {
    if (call.schema.returns()[i].alias_info() == nullptr) copy_tensors(call.results[i], stack[i]);
  }
}

// Random numbers come from the CPU's generator. Like a GPU's, they follow from the seed and the
// offset of the GPU's generator alone, and the real operator moves that offset on.
std::optional<uint64_t> random_key(const Values& arguments, at::Device device) {
  const auto given = std::ranges::find_if(arguments, &IValue::isGenerator);
  const at::Generator generator = given != arguments.end()
                                      ? given->toGenerator()
                                      : at::globalContext().defaultGenerator(device);
  const uint64_t mixed =
      (generator.current_seed() * 0x9E3779B97F4A7C15 + generator.get_offset()) * 0xBF58476D1CE4E5B9;
  return mixed >> 32;
}

void with_cpu_seed(std::optional<uint64_t> seed, const std::function<void()>& run) {
  if (!seed) return run();
  static std::mutex one_at_a_time;
  const std::scoped_lock lock(one_at_a_time);
  at::Generator generator = at::globalContext().defaultGenerator(at::kCPU);
  const Tensor state = generator.get_state();
  generator.set_current_seed(*seed);
  run();
  generator.set_state(state);
}

at::Device device_of(const Values& arguments) {
  for (const Tensor& tensor : tensors_in(arguments)) {
    if (tensor.is_cuda()) return tensor.device();
  }
  return {at::kCUDA, static_cast<c10::DeviceIndex>(current_device())};
}

void matmul_of_another_type(const Call& call) {
  call.results[0].toTensor().copy_(widened(call.tensor("self")).bmm(widened(call.tensor("mat2"))));
}

void sum_of_another_type(const Call& call) {
  const Tensor& sum = call.results[0].toTensor();
  sum.copy_(widened(call.tensor("self"))
                .addmm(widened(call.tensor("mat1")), widened(call.tensor("mat2")),
                       call["beta"].toScalar(), call["alpha"].toScalar()));
}

void fp8_matmul(const Call& call) {
  const auto scaled = [&](const char* codes, const char* scales) {
    return call.tensor(codes).to(at::kFloat).mul(call.tensor(scales));
  };
  const Tensor product = scaled("self", "scale_a").mm(scaled("mat2", "scale_b"));
  const Tensor bias = call.tensor("bias");
  call.results[0].toTensor().copy_(bias.defined() ? product.add(bias) : product);
}

// Returns our own computation for an operator that has no CPU kernel that behaves as a GPU's.
Computation computation_of(const c10::FunctionSchema& schema) {
  if (schema.name() == "aten::bmm" && schema.overload_name() == "dtype")
    return matmul_of_another_type;
  if (schema.name() == "aten::addmm" && schema.overload_name().starts_with("dtype"))
    return sum_of_another_type;
  if (schema.name() == "aten::_scaled_mm") return fp8_matmul;
  return schema.name() == "aten::_grouped_mm" ? grouped_matmul : attention_named(schema.name());
}

// A timed run must take the kernels that a GPU would, so its check of cuDNN's attention, whose
// tensors are too large to have values, passes.
void without_values(const std::string& name, const Values& results) {
  if (timed_hardware() == nullptr || name != "aten::all") return;
  const Tensor& result = results[0].toTensor();
  if (result.numel() == 1) *static_cast<bool*>(bytes_at(result.const_data_ptr())) = true;
}

class Wrapper final : public c10::OperatorKernel {
 public:
  explicit Wrapper(const c10::OperatorHandle& op)
      : real_(op.getComputedKernelForDispatchKey(DispatchKey::CUDA)),
        name_(op.schema().name()),
        own_computation_(computation_of(op.schema())),
        host_code_(host_code_named(name_)),
        is_random_(op.hasTag(at::Tag::nondeterministic_seeded)),
        reads_values_(name_ == "aten::_unique" ||  // which LibTorch 2.11 does not tag
                      op.hasTag(at::Tag::dynamic_output_shape) ||
                      op.hasTag(at::Tag::data_dependent_output)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const size_t count = op.schema().arguments().size();
    if (reads_values_ && name_ != "aten::index") return call_without_dry_run(op, *stack);
    if (dry_run() != nullptr) return real_.callBoxed(op, keys, stack);

    const Values arguments(stack->end() - count, stack->end());
    const auto key = is_random_ ? random_key(arguments, device_of(arguments)) : std::nullopt;
    DryRun run{name_.c_str()};
    {
      dry_run() = &run;
      const auto end = c10::make_scope_exit([] { dry_run() = nullptr; });
      if (host_code_ == nullptr) {
        real_.callBoxed(op, keys, stack);
      } else {
        torch::jit::drop(*stack, count);
        std::ranges::move(host_code_({op.schema(), arguments}), std::back_inserter(*stack));
      }
    }
    if (!run.work) return;

    const Values results(stack->end() - op.schema().returns().size(), stack->end());
    const Accesses accesses(op.schema(), arguments, results);
    const bool is_matmul = !run.matmuls.empty();
    if (!is_matmul && own_computation_ == nullptr)
      run.work->count(Count::kOtherBytes, accesses.moved_bytes);
    if (const pricing::Hardware* gpu = timed_hardware()) {
      const Traffic traffic{accesses.moved_bytes, accesses.written_elements};
      charge(*run.work, price_of_operator({op.schema(), arguments}, run, traffic, *gpu),
             {run.launches});
    }
    if (!run.work->touch(accesses.regions)) return without_values(name_, results);
    const at::AutoDispatchBelowADInplaceOrView without_autograd;
    const Call call{op.schema(), on_host(arguments), on_host(results), key};
    try {
      if (own_computation_ != nullptr) return own_computation_(call);
      with_cpu_seed(key, [&] { compute_on_cpu(op, call, is_matmul); });
    } catch (const c10::Error& error) {
      fault(name_, " cannot be computed: ", error.what_without_backtrace());
    }
  }

 private:
  // The host code of some operators waits for values, to learn its result or that result's size.
  void call_without_dry_run(const c10::OperatorHandle& op, c10::Stack& stack) const {
    const Values arguments = torch::jit::pop(stack, op.schema().arguments().size());
    const at::Device device = device_of(arguments);
    cudaStream_t stream = c10::cuda::getCurrentCUDAStream(device.index());
    const c10::DeviceGuard on_its_device(device);
    Work work(stream, name_.c_str());
    const Accesses accesses(op.schema(), arguments, {});
    work.count(Count::kKernelLaunches);
    work.count(Count::kOtherBytes, accesses.moved_bytes);
    charge_for(work, pricing::MemoryBound{1.0 * accesses.moved_bytes});
    work.touch(accesses.regions);
    wait_for(work.clock(), work.gpu());

    const at::AutoDispatchBelowADInplaceOrView without_autograd;
    Values results = on_host(arguments);
    op.callBoxed(&results);
    for (const IValue& result : results)
      stack.push_back(with_tensors(result, [&](const Tensor& t) { return t.to(device); }));
  }

  c10::SafeKernelFunction real_;
  std::string name_;
  Computation own_computation_;
  HostCode host_code_;
  bool is_random_;
  bool reads_values_;
};

bool needs_wrapper(const c10::OperatorHandle& op) {
  // These operators launch nothing but copies, which are simulated as they are.
  static const std::set<std::string> kRunAsTheyAre = {"aten::_local_scalar_dense", "aten::empty",
                                                      "aten::empty_strided", "aten::resize_",
                                                      "aten::set_"};
  const c10::FunctionSchema& schema = op.schema();
  if (schema.name().find("c10d") != std::string::npos) return false;  // they only call NCCL
  if (schema.name() == "aten::copy_") return true;  // one kernel serves every device
  const bool is_view = !schema.returns().empty() && schema.returns()[0].alias_info() != nullptr &&
                       !is_written(schema.returns()[0]);
  const bool sizes_its_out = op.hasTag(at::Tag::dynamic_output_shape) && schema.is_mutable();
  const bool can_be_computed = op.hasKernelForDispatchKey(DispatchKey::CPU) ||
                               computation_of(schema) != nullptr ||
                               (schema.name().starts_with("aten::") &&
                                op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd));
  return op.hasKernelForDispatchKey(DispatchKey::CUDA) && !is_view && !sizes_its_out &&
         !kRunAsTheyAre.contains(schema.name()) && can_be_computed;
}

__attribute__((constructor)) void wrap_operators() {
  struct : c10::WarningHandler {
    void process(const c10::Warning& /*that a kernel is overridden*/) override {}
  } quiet;
  const c10::WarningUtils::WarningHandlerGuard quietly(&quiet);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || !needs_wrapper(*op)) continue;
    auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Wrapper>(*op));
    the<std::vector<c10::RegistrationHandleRAII>>().push_back(dispatcher.registerImpl(
        name, DispatchKey::CUDA, std::move(kernel), std::nullopt, nullptr, "simulated"));
  }
}

}  // namespace
}  // namespace simulator
