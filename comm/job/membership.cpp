#include "comm/job/membership.h"

#include <array>

#include "core/error.h"
#include "core/random.h"

namespace zerotrain {
namespace {

// The variables that a launcher sets.
struct Convention {
  const char* name;
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
  const char* job;  // equal in all ranks of a job, and in no others
};

// The innermost launcher comes first, since torchrun may run under srun. A batch script has
// SLURM_PROCID too, but no step.
constexpr auto kConventions = std::to_array<Convention>({
    {"another launcher", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", ""},
    {"mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE", "PMIX_NAMESPACE"},
    {"mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", "SLURM_JOB_ID"},
    {"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "", "SLURM_JOB_ID"},
});

std::optional<int> environment_number(const char* name) {
  const std::optional<std::string> text = environment(name);
  if (text && !parse_count(*text))
    throw InputError("the environment variable {} is \"{}\"; it must be a whole number", name,
                     *text);
  return text ? parse_count(*text) : std::nullopt;
}

// Returns "gpu07" for the Slurm host list "gpu[07-09,12],login".
std::string first_host_of(std::string_view list) {
  std::string host;
  for (size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      host += list[at];
      continue;
    }
    host += list.substr(at + 1, list.find_first_of("-,]", at) - at - 1);
    at = std::min(list.find(']', at), list.size());
  }
  return host;
}

std::string job_name_under(const Convention& convention) {
  const std::optional<std::string> job = environment(convention.job);
  const std::optional<std::string> step = environment("SLURM_STEP_ID");
  return job && step ? formatted("{}.{}", *job, *step) : job.value_or("");
}

// Slurm says how many tasks a host has only in a list for all hosts, but every host has at least
// one.
std::optional<int> tasks_on_this_node(int tasks) {
  const std::optional<int> nodes = environment_number("SLURM_STEP_NUM_NODES");
  if (nodes == tasks) return 1;
  return nodes == 1 ? std::optional(tasks) : std::nullopt;
}

Address master_of(const Membership& member, Address master) {
  if (master.host.empty())
    master.host = environment("MASTER_ADDR")
                      .value_or(first_host_of(environment("SLURM_STEP_NODELIST").value_or("")));
  if (master.port == 0) master.port = environment_number("MASTER_PORT").value_or(0);
  if (master.port == 0) {
    // A port derived from the job's name stays below the system's ephemeral ports.
    master.port =
        member.job_name.empty()
            ? kDefaultMasterPort
            : static_cast<int>(20000 + KeyedRandom(0).with(member.job_name).bits(0) % 9000);
  }
  // A job on one host must not listen to the network.
  if (member.local_size == member.size && !member.launcher_serves_store) master.host = "127.0.0.1";
  if (master.host.empty() && member.local_size)
    throw InputError(
        "{} started ranks on several hosts, and does not say where rank 0 is. Add --master-addr",
        member.launcher);
  if (master.host.empty()) master.host = "127.0.0.1";
  return master;
}

}  // namespace

std::optional<Membership> Membership::from_environment(const Address& master) {
  for (const Convention& convention : kConventions) {
    const std::optional<int> rank = environment_number(convention.rank);
    const std::optional<int> size = environment_number(convention.size);
    // In a shell that srun started, its one task may start ranks of its own.
    if (!rank || !size || (*size == 1 && convention.name == std::string_view("srun"))) continue;
    if (*rank >= *size)
      throw InputError("{} is {}, but {} is only {}", convention.rank, *rank, convention.size,
                       *size);
    Membership member{
        .rank = *rank,
        .size = *size,
        .local_rank = environment_number(convention.local_rank),
        .local_size = environment_number(convention.local_size),
        .launcher_serves_store = environment("TORCHELASTIC_USE_AGENT_STORE") == "True",
        .attempt = environment("TORCHELASTIC_RESTART_COUNT").value_or("0"),
        .launcher = convention.name,
        .own_launcher = environment_number(kLauncherVariable),
        .job_name = job_name_under(convention)};
    if (member.own_launcher)
      member.attempt =
          formatted("{}/{}", environment(kIdentityVariable).value_or(""), member.attempt);
    if (!member.local_size) member.local_size = environment_number("LOCAL_SIZE");  // deepspeed's
    // Another launcher that Slurm has started would have said how many ranks it has here.
    member.is_slurm_task = !member.local_size && environment_number("SLURM_STEP_NUM_TASKS") == size;
    if (member.is_slurm_task) member.local_size = tasks_on_this_node(*size);
    if (*size == 1) member.local_size = 1;
    member.master = master_of(member, member.launcher_serves_store ? Address() : master);
    return member;
  }
  return std::nullopt;
}

}  // namespace zerotrain
