#include "core/child_process.h"

#include <spawn.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>

#include "core/error.h"

namespace zerotrain {

Descriptor connect_pair(Descriptor& own) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    throw Error("cannot open a socket: {}", system_error_text());
  own = Descriptor(ends[0]);
  return Descriptor(ends[1]);
}

ChildProcess::ChildProcess(const std::vector<std::string>& words, bool captures_output) {
  const Descriptor its_input = connect_pair(input);
  const Descriptor its_output = captures_output ? connect_pair(output) : Descriptor();
  std::vector<char*> arguments(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) arguments[i] = const_cast<char*>(words[i].c_str());

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, its_input.get(), STDIN_FILENO);
  if (captures_output) {
    for (const int stream : {STDOUT_FILENO, STDERR_FILENO})
      posix_spawn_file_actions_adddup2(&actions, its_output.get(), stream);
  }
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
  const int error =
      ::posix_spawnp(&id, arguments[0], &actions, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  errno = error;
  if (error != 0) throw Error("cannot start {}: {}", words[0], system_error_text());
}

}  // namespace zerotrain
