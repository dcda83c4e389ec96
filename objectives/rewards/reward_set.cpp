#include "objectives/rewards/reward_set.h"

#include <cmath>

#include "core/regex.h"
#include "generation/dispatch.h"

namespace zerotrain {
namespace {

// A reward of 1 for each answer that passes, and 0 for the others.
Reward reward_for(std::function<bool(const AnsweredPrompt&, const std::string&)> passes) {
  return [passes = std::move(passes)](const RewardBatch& batch) {
    RewardScores scores;
    for (const AnsweredPrompt& prompt : batch.prompts) {
      for (const AnsweredPrompt::Answer& answer : prompt.answers)
        scores.rewards.emplace_back(passes(prompt, answer.text) ? 1 : 0);
    }
    return scores;
  };
}

std::vector<double> checked_rewards(const RewardScores& scores, const RewardBatch& batch) {
  std::vector<const std::string*> texts;
  for (const AnsweredPrompt& prompt : batch.prompts) {
    for (const AnsweredPrompt::Answer& answer : prompt.answers) texts.push_back(&answer.text);
  }
  if (scores.rewards.size() != texts.size()) {
    throw Error("returned {} for {}. It must return one for each",
                counted(std::ssize(scores.rewards), "value"), counted(std::ssize(texts), "answer"));
  }
  for (const auto& [name, values] : scores.columns) {
    if (values.size() != texts.size())
      throw Error("logged {} as {}, for {}", counted(std::ssize(values), "value"), name,
                  counted(std::ssize(texts), "answer"));
  }
  std::vector<double> rewards;
  for (const std::optional<double>& reward : scores.rewards) {
    if (reward && !std::isfinite(static_cast<float>(*reward))) {
      throw Error(
          "returned {} for the answer {}. It must return a finite number, or None where it does "
          "not apply",
          *reward, excerpt(*texts[rewards.size()]));
    }
    rewards.push_back(reward.value_or(NAN));
  }
  return rewards;
}

}  // namespace

RewardSet::RewardSet(Options options, Job& job, Log& log)
    : options_(std::move(options)), job_(job) {
  job.enter("while the rewards were loaded");
  for_each_reward([&](size_t index) {
    rewards_.push_back(load(options_.specs[index], log));
    return Json();
  });
}

Reward RewardSet::load(const RewardSpec& spec, Log& log) {
  using enum RewardSpec::Kind;
  if (spec.kind == kScorer) {
    return reward_for(
        [scorer = spec.scorer](const AnsweredPrompt& prompt, const std::string& text) {
          return is_right(scorer, text, prompt.reference.value());
        });
  }
  if (spec.kind == kRegex) {
    return reward_for([regex = Regex(spec.argument, "--reward")](const AnsweredPrompt& /*prompt*/,
                                                                 const std::string& text) {
      return regex.is_found_in(text);
    });
  }
  if (spec.kind == kOfCaller && options_.of_caller.contains(spec.function))
    return options_.of_caller.at(spec.function);
  if (spec.kind == kOfCaller && !environment(kRewardSocketVariable)) {
    throw Error(
        "is unknown. --reward takes exact, number, regex:PATTERN and FILE.py:FUNCTION, and the "
        "file may just import the function. To resume a run whose program passed this function, "
        "the program must pass it again");
  }
  const auto file = spec.kind == kOfFile ? std::optional<Path>(spec.argument) : std::nullopt;
  PythonRewards& python =
      python_.try_emplace(file, file, options_.timeout, job_, log).first->second;
  python.check_has(spec.function);
  return [this, &python, function = spec.function](const RewardBatch& batch) {
    return python.score(function, batch, options_.columns);
  };
}

Json RewardSet::for_each_reward(const std::function<Json(size_t index)>& work) {
  Json results = Json::array();
  for (size_t index = 0; job_.rank() == 0 && results.is_array() && index < options_.specs.size();
       ++index) {
    const std::string& name = options_.specs[index].name;
    try {
      results.push_back(work(index));
    } catch (const PeerError&) {
      throw;
    } catch (const Error& error) {
      results = formatted("the reward {} {}", name, error.what());
    } catch (const std::exception& error) {
      results = formatted("the reward {} threw an exception: {}", name, error.what());
    }
  }
  results = exchange_json(job_, results).front();
  if (results.is_string()) throw RewardFailed("{}", results.get<std::string>());
  return results;
}

ScoredAnswers RewardSet::score(const RewardBatch& batch) {
  ScoredAnswers scored;
  const Json results = for_each_reward([&](size_t index) {
    RewardScores scores = rewards_[index](batch);
    const std::vector<double> rewards = checked_rewards(scores, batch);
    scored.columns.merge(scores.columns);
    return Json{{"rewards", rewards}, {"metrics", scores.metrics}};
  });
  for (size_t index = 0; index < results.size(); ++index) {
    const RewardSpec& spec = options_.specs[index];
    const std::vector<double>& rewards =
        results[index]["rewards"].get_to(scored.by_reward[spec.name]);
    scored.metrics.merge(results[index]["metrics"].get<Metrics>());
    scored.totals.resize(rewards.size(), NAN);
    for (size_t answer = 0; answer < rewards.size(); ++answer) {
      double& total = scored.totals[answer];
      if (!std::isnan(rewards[answer]))
        total = (std::isnan(total) ? 0 : total) + spec.weight * rewards[answer];
    }
  }
  return scored;
}

}  // namespace zerotrain
