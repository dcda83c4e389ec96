#include "kernels/self_check.h"

#include <ATen/ops/isclose.h>

#include <array>

#include "core/error.h"
#include "core/slice.h"
#include "kernels/attention/reference_ops.h"
#include "kernels/decoding/reference_ops.h"
#include "kernels/experts/reference_ops.h"
#include "kernels/fp8/reference_ops.h"
#include "kernels/moment_codes.h"
#include "kernels/nf4.h"
#include "kernels/recurrent/reference_ops.h"
#include "kernels/trial_operands.h"
#include "kernels/weight_rounding.h"

namespace zerotrain {
namespace {

Tensors run_optimizer_update(const Kernels& kernels, const Trial& trial) {
  Operands operands(trial);
  const int64_t count = trial.rows * trial.columns;
  const auto state = [&] { return operands.random(count, DType::kFp32); };
  for (const auto& [kind, moments] : {std::pair(OptimizerKind::kAdam, 2),
                                      {OptimizerKind::kLion, 1},
                                      {OptimizerKind::kSgd, 1},
                                      {OptimizerKind::kSgd, 0}}) {
    kernels.optimizer_update(
        {.count = count,
         .gradient = array_of(operands.matrix()),
         .master = array_of(state()),
         .first_moment = moments > 0 ? array_of(state()) : Array{},
         .second_moment = moments > 1 ? array_of(state().abs_()) : Array{},
         .weights = trial.dtype == DType::kFp32 ? Array{} : array_of(operands.matrix()),
         // The factors are large and all different, so that a factor in the wrong place shows.
         .factors = {0.5F, 0.05F, 0.95F, 0.8F, 0.2F, 0.7F, 0.3F, 0.25F, 1.5F, 0.1F, kind}});
  }
  return operands.all();
}

// The factors make every sum exact, so the noise alone decides the rounding.
Tensors run_noisy_optimizer_update(const Kernels& kernels, const Trial& trial) {
  Operands operands(trial);
  const int64_t count = trial.rows * trial.columns;
  const auto ones = [&] { return array_of(operands.random(count, DType::kBf16).fill_(1)); };
  kernels.optimizer_update(
      {count,
       array_of(operands.matrix().fill_(1)),
       ones(),
       ones(),
       ones(),
       {},
       {.keep = 1 + 0x1p-8F, .beta1 = 0x1p-8F, .beta2 = 0x1p-8F},
       {.key = 0x9E3779B9, .first = 5, .offset = 7, .run = 37, .stride = 100}});
  return operands.all_in_fp32();
}

// A value that is computed a little differently may round to the neighbouring code. So the codes
// are compared as fp16 numbers from 1,024 on, whose last place is 1.
Tensors run_update_in_8_bits(const Kernels& kernels, const Trial& trial) {
  Operands operands(trial);
  Operands of_moments(trial);
  const int64_t count = trial.rows * trial.columns;
  Tensors moments;
  const auto moment = [&](Moment kind) {
    const at::Tensor values =
        of_moments.random(count, DType::kFp32).cpu().pow(kind == Moment::kFirst ? 1 : 2);
    const at::Tensor words = values.new_empty({moment_words(count)});
    encode_moments(kind, values.data_ptr<float>(), count, words.data_ptr());
    return array_of(moments.emplace_back(words.to(trial.device)));
  };
  for (const OptimizerKind kind : {OptimizerKind::kAdam, OptimizerKind::kSgd}) {
    kernels.optimizer_update(
        {.count = count,
         .gradient = array_of(operands.matrix()),
         .master = array_of(operands.random(count, DType::kFp32)),
         .first_moment = moment(Moment::kFirst),
         .second_moment = kind == OptimizerKind::kAdam ? moment(Moment::kSecond) : Array{},
         .weights = trial.dtype == DType::kFp32 ? Array{} : array_of(operands.matrix()),
         .factors = {0.5F, 0.05F, 0.95F, 0.8F, 0.2F, 0.7F, 0.3F, 0.25F, 1.5F, 0.1F, kind},
         .noise = {.key = 0x9E3779B9},
         .has_8bit_moments = true});
  }
  Tensors results = operands.all();
  for (const at::Tensor& words : moments) {
    const at::Tensor blocks = words.cpu().view({-1, kWordsInAMomentBlock});
    const at::Tensor codes = blocks.view(at::kByte).slice(1, 0, kMomentBlock).to(at::kHalf);
    results.insert(results.end(), {codes.flatten() + 1024, blocks.select(1, -1)});
  }
  return results;
}

// The values are small enough that many are subnormal in fp16.
Tensors run_weight_rounding(const Kernels& kernels, const Trial& trial) {
  constexpr double kSize = 0x1p-12;
  Operands operands(trial);
  const int64_t count = trial.rows * trial.columns;
  kernels.optimizer_update(rounding_of(count, array_of(operands.random(count, DType::kFp32, kSize)),
                                       array_of(operands.matrix()),
                                       {.first = 5, .offset = 7, .run = 37, .stride = 100}));
  return operands.all_in_fp32(1 / kSize);
}

// The values are small enough that many are subnormal in fp16.
Tensors run_accumulate(const Kernels& kernels, const Trial& trial) {
  constexpr double kSize = 0x1p-12;
  Operands operands(trial);
  const int64_t count = trial.rows * trial.columns;
  const auto matrix = [&] { return array_of(operands.matrix(kSize)); };
  kernels.accumulate({count, array_of(operands.random(count, DType::kFp32, kSize)), matrix()});
  kernels.accumulate({count, matrix(), matrix(), /*key=*/0x9E3779B9});
  if (trial.dtype != DType::kFp32)
    kernels.accumulate({.count = count, .sum = matrix(), .term = matrix(), .compensated = true});
  return operands.all_in_fp32(1 / kSize);
}

Tensors run_drop_elements(const Kernels& kernels, const Trial& trial) {
  Operands operands(trial);
  const at::Tensor keys = operands.integers(0, int64_t{1} << 40, trial.rows);
  kernels.drop_elements({trial.rows,
                         trial.columns,
                         {keys.data_ptr<int64_t>(), 0x9E3779B9, 0x90000000, 1.5F, /*first=*/11},
                         array_of(operands.matrix()),
                         array_of(operands.matrix())});
  return operands.all();
}

Tensors run_sum_squares(const Kernels& kernels, const Trial& trial) {
  Operands operands(trial);
  kernels.sum_squares({.count = trial.rows * trial.columns,
                       .values = array_of(operands.matrix()),
                       .total = operands.random(1, DType::kFp64).abs_().data_ptr<double>()});
  return operands.all();
}

Tensors run_log_sum_exp(const Kernels& kernels, const Trial& trial) {
  Operands operands(trial);
  const at::Tensor targets = operands.targets();
  for (const bool writes_gradient : {false, true}) {
    kernels.log_sum_exp(
        {.rows = trial.rows,
         .columns = trial.columns,
         .logits = array_of(operands.matrix(writes_gradient ? 1 : 40)),  // exp alone would overflow
         .targets = targets.data_ptr<int64_t>(),
         .log_sum_exps = operands.random(trial.rows, DType::kFp32).data_ptr<float>(),
         .target_logits = operands.random(trial.rows, DType::kFp32).data_ptr<float>(),
         .writes_gradient = writes_gradient,
         .scale = 0.75F});
  }
  return operands.all();
}

Tensors run_softmax_gradient(const Kernels& kernels, const Trial& trial) {
  Operands operands(trial);
  const at::Tensor targets = operands.targets();
  const auto per_row = [&] { return operands.random(trial.rows, DType::kFp32).data_ptr<float>(); };
  for (const bool by_row : {false, true}) {
    kernels.softmax_gradient({.rows = trial.rows,
                              .columns = trial.columns,
                              .logits = array_of(operands.matrix()),
                              .targets = targets.data_ptr<int64_t>(),
                              .log_sum_exps = per_row(),
                              .scale = 0.75F,
                              .row_scales = by_row ? per_row() : nullptr});
  }
  return operands.all();
}

// The log-sum-exps are about those of the rows, so the terms are as small as in a real divergence.
Tensors run_divergence(const Kernels& kernels, const Trial& trial) {
  Operands operands(trial);
  const auto per_row = [&](double mean) {
    return operands.random(trial.rows, DType::kFp32, 0.1).add_(mean).data_ptr<float>();
  };
  const double log_sum_exp = std::log(static_cast<double>(trial.columns)) + 1;
  for (int form = 0; form < 4; ++form) {
    kernels.divergence(
        {.rows = trial.rows,
         .columns = trial.columns,
         .student = array_of(operands.random(trial.rows * (trial.columns + 3), trial.dtype)),
         .student_stride = trial.columns + 3,
         .teacher = array_of(operands.random(trial.rows * trial.columns, DType::kFp32)),
         .teacher_stride = trial.columns,
         .student_log_sum_exps = per_row(log_sum_exp),
         .teacher_log_sum_exps = per_row(log_sum_exp),
         .reverse = form % 2 == 1,
         .sums = per_row(1),
         .sums_are_given = form == 3,
         .writes_gradient = form != 2,
         .scale = 0.75F});
  }
  return operands.all();
}

Tensors run_norm_forward(const Kernels& kernels, const Trial& trial) {
  Operands operands(trial);
  const auto vector = [&] { return array_of(operands.random(trial.columns, trial.dtype)); };
  for (const bool layer_norm : {false, true}) {
    for (const bool adds : {false, true}) {
      kernels.norm_forward(
          {.norm = {trial.rows, trial.columns, layer_norm, 0.1F, vector()},
           .x = array_of(operands.matrix().add_(1)),
           .addend = adds ? array_of(operands.matrix()) : Array{},
           .bias = layer_norm ? vector() : Array{},
           .sum = adds ? array_of(operands.matrix()) : Array{},
           .out = array_of(operands.matrix()),
           .sum_again = adds && layer_norm ? array_of(operands.matrix()) : Array{}});
    }
  }
  return operands.all();
}

Tensors run_norm_backward(const Kernels& kernels, const Trial& trial) {
  constexpr int64_t kSliceRows = 2;
  Operands operands(trial);
  const auto slices = [&] {
    return array_of(
        operands.random(ceil_div(trial.rows, kSliceRows) * trial.columns, DType::kFp32));
  };
  for (const bool layer_norm : {false, true}) {
    kernels.norm_backward({.norm = {trial.rows, trial.columns, layer_norm, 0.1F,
                                    array_of(operands.random(trial.columns, trial.dtype))},
                           .sum = array_of(operands.matrix().add_(1)),
                           .d_out = array_of(operands.matrix()),
                           .d_sum = layer_norm ? Array{} : array_of(operands.matrix()),
                           .d_x = array_of(operands.matrix()),
                           .slice_rows = kSliceRows,
                           .d_weight_slices = slices(),
                           .d_bias_slices = layer_norm ? slices() : Array{}});
  }
  return operands.all();
}

Tensors run_add_rows(const Kernels& kernels, const Trial& trial) {
  Operands operands(trial);
  // The second matrix is tall. The terms are small enough for the order of the sums not to matter.
  for (const auto& [rows, columns] :
       {std::pair(trial.rows, std::min<int64_t>(trial.columns, 99)), {trial.columns, trial.rows}}) {
    kernels.add_rows({rows, columns, array_of(operands.random(rows * columns, DType::kFp32, 0.01)),
                      array_of(operands.random(columns, trial.dtype))});
  }
  return operands.all();
}

// Three query heads, two key heads and two value heads. RoPE leaves the last few elements of each
// head alone.
HeadPreparation head_preparation(Operands& operands, const Trial& trial, int64_t frequencies,
                                 bool normalizes) {
  const int64_t head_size = 2 * frequencies + 8;
  const auto table = [&] {
    return array_of(operands.random(trial.rows * frequencies, DType::kFp32, 0.5));
  };
  const auto weight = [&] {
    return normalizes ? array_of(operands.random(head_size, trial.dtype)) : Array{};
  };
  return {.tokens = trial.rows,
          .heads = 3,
          .kv_heads = 2,
          .head_size = head_size,
          .frequencies = frequencies,
          .cosines = table(),
          .sines = table(),
          .query_weight = weight(),
          .key_weight = weight(),
          .epsilon = 0.1F,
          .x = array_of(operands.random(trial.rows * 7 * head_size, trial.dtype))};
}

Tensors run_heads_forward(const Kernels& kernels, const Trial& trial) {
  Operands operands(trial);
  for (const bool normalizes : {false, true}) {
    const HeadPreparation op = head_preparation(operands, trial, trial.columns % 199, normalizes);
    kernels.heads_forward(
        {op,
         normalizes ? array_of(operands.random(op.tokens * 7 * op.head_size, trial.dtype)) : op.x});
  }
  return operands.all();
}

Tensors run_heads_backward(const Kernels& kernels, const Trial& trial) {
  constexpr int64_t kSliceTokens = 2;
  Operands operands(trial);
  for (const auto& [frequencies, normalizes] :
       {std::pair(trial.columns % 199, false), {trial.columns % 199, true}, {0, false}}) {
    const HeadPreparation op = head_preparation(operands, trial, frequencies, normalizes);
    const auto strided_heads = [&](int64_t heads) {
      return SpacedHeads{array_of(operands.random(op.tokens * heads * op.head_size, trial.dtype)),
                         heads * op.head_size};
    };
    const auto slices = [&](int64_t heads) {
      const int64_t count = ceil_div(op.tokens, kSliceTokens) * heads * op.head_size;
      return op.query_weight.data != nullptr ? array_of(operands.random(count, DType::kFp32))
                                             : Array{};
    };
    kernels.heads_backward({op, strided_heads(3), strided_heads(7), strided_heads(4),
                            strided_heads(7).array, kSliceTokens, slices(3), slices(2)});
  }
  return operands.all();
}

template <bool IsBackward>
Tensors run_activation(const Kernels& kernels, const Trial& trial) {
  Operands operands(trial);
  for (const Activation function :
       {Activation::kSilu, Activation::kGelu, Activation::kGeluTanh, Activation::kRelu,
        Activation::kClamped, Activation::kSquaredRelu, Activation::kIdentity}) {
    const bool gated = function == Activation::kSilu || function == Activation::kGeluTanh ||
                       function == Activation::kClamped;
    const auto input = [&] {
      return array_of(operands.random(trial.rows * trial.columns * (gated ? 2 : 1), trial.dtype,
                                      function == Activation::kClamped ? 3 : 2));
    };
    const ActivationForward op{trial.rows, trial.columns, function,
                               gated,      input(),       array_of(operands.matrix(0.5))};
    IsBackward ? kernels.activation_backward({op, input()}) : kernels.activation_forward(op);
  }
  return operands.all();
}

// Ids repeat, and some are the padding or lie outside the table.
Tensors run_embedding_backward(const Kernels& kernels, const Trial& trial) {
  Operands operands(trial);
  const int64_t tokens = 8 * trial.rows;
  const auto [sorted, order] = operands.integers(-1, trial.rows + 2, tokens).sort();
  kernels.embedding_backward(
      {.tokens = tokens,
       .embedding_size = trial.columns,
       .rows = trial.rows + 1,
       .padding_id = 1,
       .sorted_ids = sorted.data_ptr<int64_t>(),
       .order = order.data_ptr<int64_t>(),
       .d_out = array_of(operands.random(tokens * trial.columns, trial.dtype)),
       .d_table = array_of(operands.random((trial.rows + 1) * trial.columns, trial.dtype))});
  return operands.all();
}

// Random floats serve as packed codes, since any bits are valid codes.
Tensors run_expand_nf4(const Kernels& kernels, const Trial& trial) {
  Operands operands(trial);
  const int64_t count = trial.rows * round_up(trial.columns, kNf4Block);
  for (const Nf4Packing packing : {Nf4Packing{64}, Nf4Packing{2}}) {
    const at::Tensor packed = operands.random(packing.words(count), DType::kFp32);
    kernels.expand_nf4(packing.expansion(packed, operands.random(count, trial.dtype), trial.rows));
  }
  return operands.all();
}

constexpr std::array<int64_t, 2> kRowsInRegisters = {1160, 2568};
constexpr auto kChecks = std::to_array<KernelCheck>({
    {"optimizer_update", run_optimizer_update, use_reference<&Kernels::optimizer_update>},
    {"optimizer_update in bf16", run_noisy_optimizer_update,
     use_reference<&Kernels::optimizer_update>},
    {"optimizer_update in 8 bits", run_update_in_8_bits, use_reference<&Kernels::optimizer_update>},
    {"weight rounding", run_weight_rounding, use_reference<&Kernels::optimizer_update>},
    {"accumulate", run_accumulate, use_reference<&Kernels::accumulate>},
    {"drop_elements", run_drop_elements, use_reference<&Kernels::drop_elements>},
    {"sum_squares", run_sum_squares, use_reference<&Kernels::sum_squares>},
    {"log_sum_exp", run_log_sum_exp, use_reference<&Kernels::log_sum_exp>, kSpecialized},
    {"softmax_gradient", run_softmax_gradient, use_reference<&Kernels::softmax_gradient>},
    {"divergence", run_divergence, use_reference<&Kernels::divergence>},
    {"norm_forward", run_norm_forward, use_reference<&Kernels::norm_forward>, kSpecialized},
    {"norm_backward", run_norm_backward, use_reference<&Kernels::norm_backward>, kSpecialized,
     kRowsInRegisters},
    {"add_rows", run_add_rows, use_reference<&Kernels::add_rows>},
    {"heads_forward", run_heads_forward, use_reference<&Kernels::heads_forward>, kSpecialized},
    {"heads_backward", run_heads_backward, use_reference<&Kernels::heads_backward>, kSpecialized},
    {"activation_forward", run_activation<false>, use_reference<&Kernels::activation_forward>,
     kSpecialized},
    {"activation_backward", run_activation<true>, use_reference<&Kernels::activation_backward>,
     kSpecialized},
    {"embedding_backward", run_embedding_backward, use_reference<&Kernels::embedding_backward>},
    {"expand_nf4", run_expand_nf4, use_reference<&Kernels::expand_nf4>},
});

// The tolerance is one unit in the last place for a 16-bit result. For a wider result, it allows
// for the order of summation.
double tolerance(DType dtype) {
  if (dtype == DType::kBf16) return 0x1p-7;
  return dtype == DType::kFp16 ? 0x1p-10 : 1e-5;
}

}  // namespace

std::vector<KernelCheck> kernel_checks(KernelFamilies families) {
  std::vector<KernelCheck> checks(kChecks.begin(), kChecks.end());
  const auto add = [&](std::span<const KernelCheck> more) {
    checks.insert(checks.end(), more.begin(), more.end());
  };
  add(attention_kernel_checks());
  if (families.experts) add(expert_kernel_checks());
  if (families.convolution) add(convolution_kernel_checks());
  if (families.delta_rule) add(delta_rule_kernel_checks());
  if (families.mamba) add(mamba_kernel_checks());
  if (families.fp8) add(fp8_kernel_checks());
  if (families.decoding) add(decoding_kernel_checks());
  return checks;
}

std::optional<std::string> difference_from_reference(const KernelCheck& check,
                                                     const Kernels& kernels, const Trial& trial) {
  const Tensors expected = check.run(reference_kernels(), trial);
  const Tensors actual = check.run(kernels, trial);
  for (size_t i = 0; i < expected.size(); ++i) {
    const at::Tensor want = expected[i].cpu().to(at::kDouble);
    const at::Tensor got = actual[i].cpu().to(at::kDouble);
    const double relative = std::max(tolerance(dtype_of(expected[i])), check.least_tolerance);
    const double absolute =
        check.chains_matmuls ? 2 * tolerance(trial.dtype) * want.abs().max().item<double>() : 0;
    const at::Tensor wrong =
        at::isclose(got, want, relative, std::max(absolute, 1e-5)).logical_not().nonzero();
    if (wrong.numel() > 0) {
      const auto first = wrong[0].item<int64_t>();
      return formatted("{} in place of {} (array {}, element {}; {}, {} x {})",
                       got[first].item<double>(), want[first].item<double>(), i, first,
                       name_of(trial.dtype), trial.rows, trial.columns);
    }
  }
  return std::nullopt;
}

std::optional<std::string> fault_in(const std::function<std::optional<std::string>()>& attempt) {
  try {
    return attempt();
  } catch (const c10::OutOfMemoryError&) {
    throw;  // running out of memory says nothing about the kernel
  } catch (const c10::Error& error) {
    const std::string message = error.what_without_backtrace();
    return message.substr(0, message.find('\n'));
  }
}

std::vector<Trial> start_up_trials(const KernelCheck& check, at::Device device) {
  // An odd number of columns leaves some rows aligned and some not, and gives each a tail.
  std::vector<Trial> trials = {{device, DType::kFp32, 3, 2501},
                               {device, DType::kBf16, 3, 2501},
                               {device, DType::kFp16, 3, 2501}};
  if (check.needs_aligned_bf16) trials.clear();
  // Narrow rows, and rows too wide for a thread's registers. Both also give aligned heads.
  if (check.is_specialized) {
    trials.push_back({device, DType::kBf16, 19, 128});
    trials.push_back({device, DType::kBf16, 3, 4840});
  }
  for (const int64_t columns : check.more_columns)
    trials.push_back({device, DType::kBf16, columns < 2048 ? 19 : 3, columns});
  return trials;
}

Kernels without_faulty_kernels(Kernels kernels, KernelFamilies families, at::Device device,
                               Log& log) {
  for (const KernelCheck& check : kernel_checks(families)) {
    for (const Trial& trial : start_up_trials(check, device)) {
      std::optional<std::string> fault;
      try {
        fault = difference_from_reference(check, kernels, trial);
      } catch (const Error& error) {
        fault = error.what();  // for example, no code was built for this GPU
      }
      if (fault) {
        log.warning(
            formatted("the fused {} kernel is faulty on this device, so a slower "
                      "equivalent runs instead: {}",
                      check.name, *fault));
        check.use_reference(kernels);
        break;
      }
    }
  }
  return kernels;
}

}  // namespace zerotrain
