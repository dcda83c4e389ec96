#include "comm/job/admission.h"

#include <random>

#include "comm/job/roster.h"
#include "core/json.h"

namespace zerotrain {
namespace {

constexpr const char* kJobKey = "job";

std::string key_of_seat(int number) { return formatted("seat/{}", number); }

// All that the members of one job have in common.
std::string describe_job(const Seat& seat) {
  return formatted("{} of zerotrain {}{}", counted(seat.count, seat.kind), ZEROTRAIN_VERSION,
                   seat.job_name.empty() ? "" : " in the scheduler's job " + seat.job_name);
}

std::string new_identity() {
  std::random_device random;
  return formatted("{:08x}{:08x}", random(), random());
}

}  // namespace

std::string take_seat(const Store& store, const Seat& seat, const TimeLimits& limits,
                      const std::function<void()>& poll) {
  const std::string place = formatted("{} port {}", store.address().host, store.address().port);
  const std::string own_job = describe_job(seat);
  if (seat.number == 0) store.set_if_absent(kJobKey, Json{own_job, new_identity()}.dump());
  std::optional<std::string> found;
  const auto is_open = [&] {
    poll();
    found = store.find(kJobKey);
    return found.has_value();
  };
  if (!poll_until(is_open, limits.arrival)) {
    throw Error(
        "{} 0 did not arrive at {} within {} (--join-timeout). No step ran. Check that it has "
        "started, and that no other program has that port",
        seat.kind, place, human_seconds(limits.arrival));
  }
  const Json job = Json::parse(found.value());
  if (job.at(0) != own_job) {
    throw InputError(
        "the job at {} has {}, and this one has {}. Give a second job another --master-port, or "
        "start the same zerotrain in the same way on all hosts",
        place, job.at(0).get<std::string>(), own_job);
  }
  const Peer self = Peer::self();
  const Json own = {self.host, self.process, self.machine};
  const Json holder = Json::parse(store.set_if_absent(key_of_seat(seat.number), own.dump()));
  if (holder != own) {
    throw InputError(
        "the job at {0} has its {1} {2} already: process {3} on {4}. Give a second job another "
        "--master-port, or each {1} of one job its own number",
        place, seat.kind, seat.number, holder.at(1).dump(), holder.at(0).get<std::string>());
  }
  return job.at(1);
}

void give_up_seat(const Store& store, int number) { store.erase(key_of_seat(number)); }

}  // namespace zerotrain
