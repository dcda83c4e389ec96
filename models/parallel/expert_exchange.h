// Expert parallelism. Each rank keeps an even share of a layer's experts, and tokens travel to
// them. A token goes to a rank once, however many of its experts are there, and one sum comes back.
//
// Routing is uneven, and no token is dropped. If some rank would get more than its limit, the
// tokens travel in several rounds, which backward recomputes one at a time.
#pragma once

#include "kernels/experts/routing.h"
#include "models/block_parts.h"

namespace zerotrain {

class ExpertExchange {
 public:
  // Returns the sum of this rank's experts' results for each row of `x`.
  using RunExperts =
      std::function<at::Tensor(const ProjectionInput& x, const RoutedTokens& routed, bool unread)>;

  struct Experts {
    RunExperts run;
    Tensors weights;  // the block's
    // Given the most tokens that any rank has, how many of them a round is meant for.
    std::function<int64_t(int64_t tokens)> round_tokens;
    bool unread = false;  // only backward is wanted
  };

  // Throws InputError unless there is an expert for each rank.
  ExpertExchange(int64_t experts, int64_t top_k, const MeshPosition& position);

  int64_t ranks() const { return ranks_.size; }
  Range own_experts() const { return even_share(experts_, ranks_.size, ranks_.rank); }
  int64_t most_experts() const { return ceil_div(experts_, ranks()); }

  // How many routed tokens a rank gets under even routing, if every rank has `tokens`.
  int64_t even_load(int64_t tokens) const;
  // The most that it takes in one round.
  int64_t load_limit(int64_t tokens) const;
  // To how many ranks a token goes on average, its own included, if its experts are random.
  double ranks_of_a_token() const;

  // Returns the sum of each token's experts' results. Collective, and waits for the device.
  at::Tensor operator()(const at::Tensor& x, const RoutedTokens& routed, const Experts& experts,
                        const ForwardContext& context) const;

 private:
  struct Round;

  std::vector<Round> rounds_of(const at::Tensor& counts, int64_t tokens,
                               const Experts& experts) const;
  at::Tensor run_round(const Round& round, const Tensors& inputs, const Experts& experts,
                       const Kernels& kernels, Communicator& group) const;

  int64_t experts_;
  int64_t top_k_;
  MeshView ranks_;
};

}  // namespace zerotrain
