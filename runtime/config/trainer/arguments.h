// The Trainer's arguments that a run is given, in TRL's YAML or JSON file and on the command line.
#pragma once

#include <set>

#include "runtime/config/setting.h"

namespace zerotrain {

class TrainerArguments {
 public:
  // Nothing unless the settings have such a file, or a flag that only the Trainer has. Throws
  // InputError for the file of another trainer.
  static std::optional<TrainerArguments> find(const Settings& settings);

  // The rest of the settings: the DeepSpeed config, and zerotrain's own flags.
  const Settings& own_settings() const { return own_; }
  const std::optional<Path>& file() const { return file_; }

  // Looks at an argument without using it. It is null if it is absent.
  const Json& peek(const std::string& name) const;
  // Whether it is given as null, or as None.
  bool is_unset_on_purpose(const std::string& name) const {
    return values_.contains(name) && peek(name).is_null();
  }
  bool is_on_command_line(const std::string& name) const { return typed_.contains(name); }
  // How messages name it: as a flag, or as a key of the file.
  std::string origin_of(const std::string& name) const;

  // These use an argument. One that is never used has no effect. A value of the wrong type is
  // refused, and reads as absent.
  Json take(const std::string& name);
  std::optional<bool> take_switch(const std::string& name);
  std::optional<double> take_number(const std::string& name);
  std::optional<std::string> take_word(const std::string& name);  // in lower case
  std::vector<std::string> take_list(const std::string& name);
  Json take_structure(const std::string& name);  // which may be given as JSON text

  // Drops one of zerotrain's own flags, whose value the translation has refined.
  void take_over(const AnySetting& own) { own_.flags.erase(own.flag().name); }

  void refuse(const std::string& name, std::string_view reason);

  // Throws one InputError with every refusal, including the bad values among `settings`. Otherwise
  // logs the arguments that have no effect.
  void conclude(const std::vector<const AnySetting*>& settings, Log& log);

 private:
  void add_flag(const std::string& flag, const std::vector<std::string>& values);

  Settings own_;
  std::optional<Path> file_;
  Json values_ = Json::object();
  std::set<std::string> typed_;
  std::set<std::string> used_;
  std::vector<std::string> refusals_;
};

}  // namespace zerotrain
