// Describes a LibTorch operator's launches to the pricing functions.
#include "tests/simulator/clock/timeline.h"
#include "tests/simulator/gpu/memory.h"
#include "tests/simulator/operators/call.h"

namespace simulator {
namespace {

using pricing::Attention;

// The scores that one head of a sequence computes, if a query sees at most `window` keys.
double scores_of(double queries, double keys, bool causal, double window) {
  if (!causal) return queries * keys;
  const auto up_to = [&](double last) {
    const double rising = std::clamp(last, 0.0, window);
    return rising * (rising + 1) / 2 + std::max(last - window, 0.0) * window;
  };
  return up_to(keys) - up_to(keys - queries);
}

// The lengths of the sequences: by their offsets if there are any, or else all as `tokens`.
std::vector<double> lengths_of(const at::Tensor& offsets, int64_t batch, int64_t tokens) {
  if (!offsets.defined() || offsets.numel() == 0) return std::vector<double>(batch, tokens);
  const auto* starts = static_cast<const int32_t*>(bytes_at(offsets.const_data_ptr()));
  std::vector<double> lengths(offsets.numel() - 1);
  for (size_t i = 0; i < lengths.size(); ++i) lengths[i] = starts[i + 1] - starts[i];
  return lengths;
}

Attention describe_attention(const Call& call, int64_t bytes) {
  const std::string& name = call.schema.name();
  const auto is = [&](const char* word) { return name.find(word) != std::string::npos; };
  const at::Tensor query = call.tensor("query");
  Attention attention{.kernel = is("cudnn")   ? Attention::Kernel::kCudnn
                                : is("flash") ? Attention::Kernel::kFlash
                                              : Attention::Kernel::kMemoryEfficient,
                      .backward = is("backward"),
                      .head_size = query.size(-1),
                      .bytes = static_cast<double>(bytes)};
  const bool has_heads_first = is("scaled_dot_product");
  const int64_t heads = query.size(has_heads_first ? -3 : -2);
  const auto lengths = [&](const char* tensor, const char* offsets) {
    return lengths_of(call.tensor(offsets), query.size(0),
                      call.tensor(tensor).size(has_heads_first ? -2 : -3));
  };
  const bool is_efficient = is("efficient");
  const auto queries = lengths("query", is_efficient ? "cu_seqlens_q" : "cum_seq_q");
  const auto keys = lengths("key", is_efficient ? "cu_seqlens_k" : "cum_seq_k");
  const int64_t before = call["window_size_left"].toOptional<int64_t>().value_or(-1);
  const bool causal = is_efficient ? call["custom_mask_type"].toInt() != 0
                                   : call["is_causal"].toBool() || before >= 0;
  for (size_t i = 0; i < queries.size(); ++i) {
    attention.queries += heads * queries[i];
    attention.scores +=
        heads * scores_of(queries[i], keys[i], causal, before >= 0 ? before + 1 : keys[i]);
  }
  return attention;
}

// The groups are taken to be equal. They divide the rows, or for weights' gradients the inner
// dimension.
pricing::Matmul describe_grouped(const Call& call) {
  const at::Tensor a = call.tensor("self");
  const at::Tensor b = call.tensor("mat2");
  pricing::Matmul matmul{.m = a.size(-2), .n = b.size(-1), .k = a.size(-1), .grouped = true};
  int64_t& divided = b.dim() == 3 ? matmul.m : matmul.k;
  matmul.batch = std::clamp<int64_t>(divided, 1, call.tensor("offs").numel());
  divided = (divided + matmul.batch - 1) / matmul.batch;
  return matmul;
}

// Depending on the GPU, LibTorch calls cuBLAS or a kernel of its own.
pricing::Matmul describe_fp8(const Call& call) {
  const at::Tensor a = call.tensor("self");
  return {.m = a.size(0), .n = call.tensor("mat2").size(1), .k = a.size(1), .input_bytes = 1};
}

}  // namespace

pricing::Price price_of_operator(const Call& call, const DryRun& run, const Traffic& traffic,
                                 const pricing::Hardware& gpu) {
  const std::string& name = call.schema.name();
  const auto memory_bound = [&](double bytes, int64_t launches) {
    const double strided = run.is_strided ? traffic.written_elements : 0;
    return price_of(pricing::MemoryBound{bytes, launches, strided}, gpu);
  };
  if (attention_named(name) != nullptr)
    return price_of(describe_attention(call, traffic.bytes), gpu);
  if (name == "aten::_scaled_mm") return price_of(describe_fp8(call), gpu);
  if (run.matmuls.empty()) {
    return name == "aten::_grouped_mm" ? price_of(describe_grouped(call), gpu)
                                       : memory_bound(traffic.bytes, run.launches);
  }
  pricing::Price price;
  for (const pricing::Matmul& matmul : run.matmuls) price += price_of(matmul, gpu);
  // A matmul's other launches copy an operand, most often what is added to the result.
  if (const int64_t copies = run.launches - std::ssize(run.matmuls); copies > 0)
    price += memory_bound(2.0 * traffic.written_elements * run.matmuls[0].output_bytes, copies);
  return price;
}

}  // namespace simulator
