// Collectives for CPU ranks on several hosts, through the Gloo inside LibTorch.
#define USE_C10D_GLOO
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "comm/job/job.h"

namespace zerotrain {
namespace {

using namespace std::chrono_literals;
using c10d::ProcessGroupGloo;

std::shared_ptr<gloo::transport::Device> network_device(const Job& job) {
  if (const auto interface = environment("GLOO_SOCKET_IFNAME")) {
    return ProcessGroupGloo::createDeviceForInterface(*interface);
  }
  // A job on one host must not listen to the network.
  const Address& master = job.store().address();
  if (job.is_on_one_host() || master.is_loopback())
    return ProcessGroupGloo::createDeviceForHostname("127.0.0.1");
  // Gloo's default is the address of the host's name, which the other hosts often cannot reach.
  const std::optional<std::string> own =
      master.host.empty() ? std::nullopt : own_address_towards(master);
  return own ? ProcessGroupGloo::createDeviceForHostname(*own)
             : ProcessGroupGloo::createDefaultDevice();
}

void blaming_peers(std::string_view what, const std::function<void()>& call) {
  try {
    call();
  } catch (const std::exception& error) {
    throw PeerError("{}: {}", what, Failure::from(error).message);
  }
}

class GlooTransport final : public Transport {
 public:
  GlooTransport(Job& job, const Group& group)
      : rank_(group.index), cancellation_(job.cancellation()) {
    const auto options = ProcessGroupGloo::Options::create();
    options->devices = {network_device(job)};
    options->timeout = 24h * 20;  // the job has its own time limits
    options->threads = 1;
    const std::string prefix = formatted("{}/{}", job.unique_prefix(), group.ranks.front());
    job.barrier();  // Gloo's own wait for the others could not be cancelled
    const auto rendezvous = job.store().scoped(prefix).native();
    blaming_peers("Gloo could not connect", [&] {
      gloo_ = c10::make_intrusive<ProcessGroupGloo>(rendezvous, rank_, group.size(), options);
    });
  }

  ~GlooTransport() override {
    // Gloo's destructor waits for work in flight, which would wait for a rank that is gone.
    if (abandoned_) (void)gloo_.release();
  }

  void all_gather(const at::Tensor& unsharded, const at::Tensor& part) override {
    at::Tensor output = unsharded.view(-1);
    at::Tensor input = part.view(-1);
    finish(gloo_->_allgather_base(output, input));
  }

  // A ring reduce-scatter. Gloo implements its own as an all-reduce, which sends twice as much.
  void reduce_scatter(const at::Tensor& part, const at::Tensor& unsharded) override {
    constexpr int64_t kChunk = int64_t{1} << 20;
    const int size = gloo_->getSize();
    const at::Tensor parts = unsharded.view({size, -1});
    for (const at::Tensor& chunks : parts.split(kChunk, 1)) {
      const at::Tensor received = chunks.new_empty({chunks.size(1)});
      for (int hop = 1; hop < size; ++hop) {
        pass_on(chunks[(rank_ + size - hop) % size], received);
        chunks[(rank_ + size - hop - 1) % size].add_(received);
      }
    }
    const at::Tensor own = parts[rank_];
    if (own.data_ptr() != part.data_ptr()) part.view(-1).copy_(own);
  }

  void all_reduce(const at::Tensor& values) override {
    Tensors tensors = {values};
    finish(gloo_->allreduce(tensors));
  }

  void broadcast(const at::Tensor& values, int root) override {
    Tensors tensors = {values};
    finish(gloo_->broadcast(tensors, {.rootRank = root}));
  }

  void all_to_all(const RowsByRank& received, const RowsByRank& sent) override {
    RowsByRank in = received;
    RowsByRank out = sent;
    finish(gloo_->alltoall_base(in.rows, out.rows, in.counts, out.counts));
  }

 private:
  // Sends to the next rank, and receives from the previous one. It uses all-to-all, since Gloo's
  // send and receive cannot be cancelled.
  void pass_on(const at::Tensor& sent, const at::Tensor& received) {
    const int size = gloo_->getSize();
    RowCounts to(size);
    RowCounts from(size);
    to[(rank_ + 1) % size] = from[(rank_ + size - 1) % size] = sent.numel();
    all_to_all({received, from}, {sent, to});
  }

  void finish(const c10::intrusive_ptr<c10d::Work>& work) {
    for (auto pause = 20us; !work->isCompleted(); pause = std::min(pause * 2, 500us)) {
      if (cancellation_->cancelled()) abandoned_ = true;
      cancellation_->poll();
      std::this_thread::sleep_for(pause);
    }
    blaming_peers("a Gloo collective failed", [&] { work->wait(); });
    cancellation_->advance();
  }

  int rank_;
  std::shared_ptr<Cancellation> cancellation_;
  c10::intrusive_ptr<c10d::Backend> gloo_;
  bool abandoned_ = false;
};

}  // namespace

bool built_with_gloo() { return true; }

std::shared_ptr<Transport> make_gloo_transport(Job& job, const Group& group) {
  return std::make_shared<GlooTransport>(job, group);
}

}  // namespace zerotrain
