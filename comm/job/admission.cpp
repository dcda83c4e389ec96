#include "comm/job/admission.h"

#include <random>

#include "comm/job/roster.h"
#include "core/json.h"

namespace zerotrain {
namespace {

constexpr const char* kJobKey = "job";

std::string key_of_member(int number) { return formatted("seat/{}", number); }

// Describes everything that the members of one job must agree on.
std::string describe_job(const MemberInfo& member) {
  return formatted("{} of zerotrain {}{}", counted(member.count, member.kind), ZEROTRAIN_VERSION,
                   member.job_name.empty() ? "" : " in the scheduler's job " + member.job_name);
}

std::string new_identity() {
  std::random_device random;
  return formatted("{:08x}{:08x}", random(), random());
}

}  // namespace

std::string register_member(const Store& store, const MemberInfo& member, const TimeLimits& limits,
                            const std::function<void()>& poll) {
  const std::string place = formatted("{} port {}", store.address().host, store.address().port);
  const std::string own_job = describe_job(member);
  if (member.number == 0) store.set_if_absent(kJobKey, Json{own_job, new_identity()}.dump());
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
        member.kind, place, human_seconds(limits.arrival));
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
  const Json holder = Json::parse(store.set_if_absent(key_of_member(member.number), own.dump()));
  if (holder != own) {
    throw InputError(
        "the job at {0} has its {1} {2} already: process {3} on {4}. Give a second job another "
        "--master-port, or each {1} of one job its own number",
        place, member.kind, member.number, holder.at(1).dump(), holder.at(0).get<std::string>());
  }
  return job.at(1);
}

void unregister_member(const Store& store, int number) { store.erase(key_of_member(number)); }

}  // namespace zerotrain
