#include "models/parallel/head_exchange.h"

#include <ATen/ops/cat.h>

#include <numeric>

#include "core/error.h"
#include "kernels/autograd.h"
#include "models/parallel/collectives.h"

namespace zerotrain {

// The two directions of one exchange. Each is the other's backward.
class HeadExchange::Trade {
 public:
  struct Part {
    int64_t columns;
    Range HeadShare::* heads;
  };

  Trade(const HeadExchange& exchange, const std::vector<Part>& parts, const ForwardContext& context)
      : group_(context.mesh.sequence()),
        tile_tokens_(context.tile.ids.size(0)),
        tokens_(context.own_tokens.size()),
        rows_(context.batch.ids.size(0)) {
    for (const Part& part : parts) widths_.push_back(part.columns);
    std::vector<int64_t> widths;
    for (const HeadShare& share : exchange.shares_) {
      int64_t& width = widths.emplace_back();
      std::vector<Range>& columns = columns_.emplace_back();
      for (const auto& [all, heads] : parts)
        width +=
            columns.emplace_back((share.*heads).scaled(all / (exchange.all_.*heads).size())).size();
    }
    for (int rank = 0; rank < group_.size(); ++rank) {
      of_own_tokens_.push_back(tokens_ * widths[rank]);
      of_own_heads_.push_back(even_share(tile_tokens_, group_.size(), rank).size() *
                              widths[group_.rank()]);
    }
  }

  // The ranks' tokens arrive in their order, so nothing needs unpacking.
  at::Tensor to_heads(const Tensors& parts) const {
    const at::Tensor packed =
        parts[0].new_empty({std::reduce(of_own_tokens_.begin(), of_own_tokens_.end())});
    for_each_rank(packed, [&](at::Tensor matrix, const std::vector<Range>& columns) {
      Tensors slices;
      for (size_t i = 0; i < parts.size(); ++i) slices.push_back(slice_of(parts[i], columns[i]));
      at::cat_out(matrix, slices, 1);
    });
    return exchange_rows(packed, of_own_tokens_, of_own_heads_, group_).view({tile_tokens_, -1});
  }

  // What several ranks send for the same key-value head is added up.
  Tensors to_tokens(const at::Tensor& of_heads) const {
    const at::Tensor packed =
        exchange_rows(of_heads.flatten(), of_own_heads_, of_own_tokens_, group_);
    Tensors parts;
    for (const int64_t width : widths_) {
      parts.push_back(packed.new_empty({rows_, width}));
      if (tokens_ == 0) parts.back().zero_();
    }
    std::vector<int64_t> written(parts.size());
    for_each_rank(packed, [&](const at::Tensor& matrix, const std::vector<Range>& columns) {
      int64_t first = 0;
      for (size_t i = 0; i < parts.size(); first += columns[i++].size()) {
        const at::Tensor term = matrix.narrow(1, first, columns[i].size());
        const at::Tensor sum = slice_of(parts[i], columns[i]);
        std::exchange(written[i], columns[i].end) > columns[i].begin ? sum.add_(term)
                                                                     : sum.copy_(term);
      }
    });
    return parts;
  }

 private:
  static at::Tensor slice_of(const at::Tensor& part, Range columns) {
    return part.narrow(1, columns.begin, columns.size());
  }

  // Visits the matrix that `packed` holds for each rank, and that rank's columns of each part.
  template <class Visit>
  void for_each_rank(const at::Tensor& packed, const Visit& visit) const {
    const Tensors matrices = packed.split_with_sizes(of_own_tokens_);
    for (size_t rank = 0; tokens_ > 0 && rank < matrices.size(); ++rank)
      visit(matrices[rank].view({tokens_, -1}), columns_[rank]);
  }

  Communicator& group_;
  int64_t tile_tokens_;
  int64_t tokens_;
  int64_t rows_;                             // `tokens_`, or the placeholder's one
  std::vector<int64_t> widths_;              // by part
  std::vector<std::vector<Range>> columns_;  // by rank and part
  // The elements that this rank exchanges with each rank, on either side of the trade.
  RowCounts of_own_tokens_;
  RowCounts of_own_heads_;
};

HeadExchange::HeadExchange(HeadCounts heads, int64_t fewest, const MeshPosition& position)
    : all_{{0, heads.query}, {0, heads.key_value}} {
  const int size = position.sequence.size;
  if (fewest < size) {
    throw InputError(
        "sequence_parallel_size is {}, but a layer has only {}{}. The sizes that work are {}", size,
        counted(fewest, "head"), position.tensor.size > 1 ? " on a tensor-parallel rank" : "",
        join(group_sizes(position.data.size, fewest)));
  }
  for (int rank = 0; rank < size; ++rank) shares_.push_back(share_of_heads(heads, size, rank));
}

HeadCounts HeadExchange::most() const {
  HeadCounts most;
  for (const HeadShare& share : shares_)
    most = {std::max(most.query, share.query.size()),
            std::max(most.key_value, share.key_value.size())};
  return most;
}

HeadShare HeadExchange::own(const ForwardContext& context) const {
  return context.is_split ? shares_[context.mesh.sequence().rank()] : all_;
}

at::Tensor HeadExchange::own_rows(const OfHeads& weight, const ForwardContext& context) const {
  const auto& [values, heads] = weight;
  if (!context.is_split || !values.defined()) return values;
  const Range rows = (own(context).*heads).scaled(values.size(0) / (all_.*heads).size());
  return values.narrow(0, rows.begin, rows.size());
}

at::Tensor HeadExchange::to_heads(const std::vector<OfHeads>& parts,
                                  const ForwardContext& context) const {
  Tensors inputs;
  std::vector<Trade::Part> shapes;
  shapes.reserve(parts.size());
  for (const auto& [values, heads] : parts)
    shapes.push_back({inputs.emplace_back(values).size(1), heads});
  const Trade trade(*this, shapes, context);
  return record(inputs, [&]() -> Recorded {
    return {{trade.to_heads(inputs).detach()},
            [trade](const Tensors& gradients) { return trade.to_tokens(gradients[0]); }};
  })[0];
}

at::Tensor HeadExchange::to_tokens(const at::Tensor& mixed, const ForwardContext& context) const {
  const int64_t columns = mixed.size(1) / own(context).query.size() * all_.query.size();
  const Trade trade(*this, {{columns, &HeadShare::query}}, context);
  return record({mixed}, [&]() -> Recorded {
    return {trade.to_tokens(mixed),
            [trade](const Tensors& gradients) -> Tensors { return {trade.to_heads(gradients)}; }};
  })[0];
}

}  // namespace zerotrain
