// Collectives for GPUs, through NCCL's C API on our own streams.
#include <c10/util/ScopeExit.h>
#include <nccl.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <future>

#include "comm/job/job.h"
#include "device/cuda.h"

namespace zerotrain {
namespace {

using namespace std::chrono_literals;

void check(ncclResult_t result, const char* what) {
  if (result == ncclSuccess) return;
  const std::string message = formatted("{} failed: {}. {} (NCCL_DEBUG=WARN tells more)", what,
                                        ncclGetErrorString(result), ncclGetLastError(nullptr));
  if (message.find("out of memory") != std::string::npos) {
    throw CapacityError(
        "the GPU is out of memory for NCCL's buffers. Use one that is idle, or set "
        "NCCL_MAX_NCHANNELS=4 to make them smaller. {}",
        message);
  }
  // A peer's death also shows as a failed system call.
  if (result == ncclRemoteError || result == ncclSystemError) throw PeerError("{}", message);
  throw Error("{}", message);
}

ncclDataType_t nccl_type(const at::Tensor& tensor) {
  // In the order of DType.
  constexpr std::array kTypes = {ncclFloat32, ncclBfloat16, ncclFloat16, ncclFloat64};
  return kTypes.at(static_cast<size_t>(dtype_of(tensor)));
}

ncclUniqueId agree_on_id(Job& job, const Group& group) {
  ncclUniqueId id{};
  if (group.index == 0) check(ncclGetUniqueId(&id), "ncclGetUniqueId");
  const std::string agreed = job.exchange({id.internal, sizeof id.internal})[group.ranks.front()];
  agreed.copy(id.internal, sizeof id.internal);
  return id;
}

// An abort frees memory, which waits for every kernel on the GPU. Only aborts within one NCCL group
// tell all those kernels to stop first. A broken GPU may still hang the abort, so it runs on its
// own thread.
void abort_together(std::vector<ncclComm_t> communicators) {
  std::erase(communicators, nullptr);
  if (communicators.empty()) return;
  std::packaged_task<void()> abort([communicators] {
    (void)ncclGroupStart();
    for (ncclComm_t communicator : communicators) (void)ncclCommAbort(communicator);
    (void)ncclGroupEnd();
  });
  const std::future<void> aborted = abort.get_future();
  std::thread(std::move(abort)).detach();
  aborted.wait_for(3s);
}

class NcclTransport final : public Transport {
 public:
  // Binds to the calling thread's current GPU.
  NcclTransport(Job& job, const Group& group) : cancellation_(job.cancellation()) {
    // Several communicators are in flight at once. This setting makes NCCL keep the order in which
    // the host launched their kernels, which is the same on all ranks.
    ::setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", /*replace=*/0);
    // A job on one host must not listen to the network.
    if (job.is_on_one_host()) ::setenv("NCCL_SOCKET_IFNAME", "lo", /*replace=*/0);
    const ncclUniqueId id = agree_on_id(job, group);
    ncclComm_t created = nullptr;
    check(ncclCommInitRank(&created, group.size(), id, group.index), "ncclCommInitRank");
    communicator_ = created;
  }

  // ncclCommDestroy may wait for the other ranks, and an error may be this rank's alone.
  ~NcclTransport() override {
    if (cancellation_->cancelled() || std::uncaught_exceptions() > exceptions_in_flight_)
      abort_together({release()});
    if (communicator_ != nullptr) (void)ncclCommDestroy(communicator_);
  }

  void all_gather(const at::Tensor& unsharded, const at::Tensor& part) override {
    enqueue("ncclAllGather", [&](ncclComm_t communicator) {
      return ncclAllGather(part.data_ptr(), unsharded.data_ptr(), part.numel(), nccl_type(part),
                           communicator, current_cuda_stream());
    });
  }

  void reduce_scatter(const at::Tensor& part, const at::Tensor& unsharded) override {
    enqueue("ncclReduceScatter", [&](ncclComm_t communicator) {
      return ncclReduceScatter(unsharded.data_ptr(), part.data_ptr(), part.numel(), nccl_type(part),
                               ncclSum, communicator, current_cuda_stream());
    });
  }

  void all_reduce(const at::Tensor& values) override {
    enqueue("ncclAllReduce", [&](ncclComm_t communicator) {
      return ncclAllReduce(values.data_ptr(), values.data_ptr(), values.numel(), nccl_type(values),
                           ncclSum, communicator, current_cuda_stream());
    });
  }

  void broadcast(const at::Tensor& values, int root) override {
    enqueue("ncclBroadcast", [&](ncclComm_t communicator) {
      return ncclBroadcast(values.data_ptr(), values.data_ptr(), values.numel(), nccl_type(values),
                           root, communicator, current_cuda_stream());
    });
  }

  // NCCL's own all-to-all takes only equal parts.
  void all_to_all(const RowsByRank& received, const RowsByRank& sent) override {
    const Tensors in = received.parts();
    const Tensors out = sent.parts();
    in_one_launch([&] {
      for (int peer = 0; peer < std::ssize(in); ++peer) {
        enqueue("ncclSend", [&](ncclComm_t communicator) {
          return ncclSend(out[peer].data_ptr(), out[peer].nbytes(), ncclUint8, peer, communicator,
                          current_cuda_stream());
        });
        enqueue("ncclRecv", [&](ncclComm_t communicator) {
          return ncclRecv(in[peer].data_ptr(), in[peer].nbytes(), ncclUint8, peer, communicator,
                          current_cuda_stream());
        });
      }
    });
  }

  void in_one_launch(const std::function<void()>& calls) override {
    enqueue("ncclGroupEnd", [&](ncclComm_t /*communicator*/) {
      check(ncclGroupStart(), "ncclGroupStart");
      auto on_error = c10::make_scope_exit([] { (void)ncclGroupEnd(); });
      calls();
      on_error.release();
      return ncclGroupEnd();
    });
  }

  void check_health() override {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock || communicator_ == nullptr) return;
    ncclResult_t state = ncclSuccess;
    check(ncclCommGetAsyncError(communicator_, &state), "ncclCommGetAsyncError");
    if (state != ncclInProgress) check(state, "a NCCL collective");
  }

  // Gives up the communicator, so that the caller can abort it. Later calls return null.
  ncclComm_t release() {
    // A call that holds the lock this long is stuck inside NCCL, and only the abort can end it.
    const std::unique_lock lock(mutex_, 1s);
    return communicator_.exchange(nullptr);
  }

 private:
  template <class Call>
  void enqueue(const char* name, const Call& call) {
    const std::scoped_lock lock(mutex_);
    cancellation_->check();  // the job is always cancelled before an abort
    check(call(communicator_), name);
  }

  std::shared_ptr<Cancellation> cancellation_;
  int exceptions_in_flight_ = std::uncaught_exceptions();
  // Held while NCCL is called, so that an abort does not free a communicator that is in use.
  std::recursive_timed_mutex mutex_;
  std::atomic<ncclComm_t> communicator_ = nullptr;
};

}  // namespace

std::optional<std::string> nccl_version() {
  int version = 0;
  check(ncclGetVersion(&version), "ncclGetVersion");
  return formatted("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

std::shared_ptr<Transport> make_nccl_transport(Job& job, const Group& group) {
  return std::make_shared<NcclTransport>(job, group);
}

void abort_nccl(const std::vector<std::shared_ptr<Transport>>& transports) {
  std::vector<ncclComm_t> communicators;
  for (const std::shared_ptr<Transport>& transport : transports) {
    if (auto* nccl = dynamic_cast<NcclTransport*>(transport.get()))
      communicators.push_back(nccl->release());
  }
  abort_together(std::move(communicators));
}

}  // namespace zerotrain
