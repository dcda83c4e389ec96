#pragma once

#include "comm/job/store.h"

namespace zerotrain {

// Why a job ended early.
struct Failure {
  int exit_status = 1;
  std::string message;
  bool lasting = false;  // a restart would not help

  static Failure from(const std::exception& error);

  // Stores `failure` as the job's cause of failure, unless one is stored already. Returns the
  // stored cause.
  static Failure post(const Store& store, const Failure& failure);
  static std::optional<Failure> posted(const Store& store);
};

}  // namespace zerotrain
