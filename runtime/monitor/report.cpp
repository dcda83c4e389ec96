#include "runtime/monitor/report.h"

#include <fstream>

#include "runtime/monitor/chart.h"

namespace zerotrain {
namespace {

constexpr const char* kStyle = R"(
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
h2 { font-size: 1rem } h1 { font-size: 1.4rem; overflow-wrap: anywhere }
th { text-align: left; vertical-align: top; padding-right: 1.5rem; font-weight: 500; opacity: .7; white-space: nowrap }
td, pre { overflow-wrap: anywhere; white-space: pre-wrap }
main { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(24rem, 100%), 1fr)); gap: 1.5rem; margin: 2rem 0 }
figure { margin: 0 } figcaption { font-weight: 600 } figcaption span { font-weight: 400; margin-left: .6rem }
svg text { fill: currentColor; opacity: .7; font-size: 11px } svg line { stroke: #8884 }
polyline { fill: none; stroke: currentColor; stroke-width: 1.6; stroke-linejoin: round } circle { fill: currentColor }
.s0 { color: #2f7ed8 } .s1 { color: #d9731a } .s2 { color: #2a9d6a } .s3 { color: #a05fc9 } .s4 { color: #888 }
.bar { display: flex; height: 1.6rem; margin: .6rem 0 } .bar div { background: currentColor }
)";

// A metric's means over bins of steps. The bins double in width whenever there are too many.
class Curve {
 public:
  void add(double step, double value) {
    if (bins_.empty() || bins_.back().count >= width_) bins_.emplace_back();
    bins_.back() += {step, value, 1};
    if (bins_.size() <= kMostPoints) return;
    std::vector<Bin> merged((bins_.size() + 1) / 2);
    for (size_t i = 0; i < bins_.size(); ++i) merged[i / 2] += bins_[i];
    bins_ = std::move(merged);
    width_ *= 2;
  }

  Series series(std::string name, double unit = 1) const {
    Series all{std::move(name)};
    for (const Bin& bin : bins_)
      all.points.emplace_back(bin.steps / bin.count, bin.values / bin.count / unit);
    return all;
  }

 private:
  static constexpr size_t kMostPoints = 600;
  struct Bin {
    double steps = 0;
    double values = 0;
    double count = 0;

    void operator+=(const Bin& other) {
      *this = {steps + other.steps, values + other.values, count + other.count};
    }
  };

  std::vector<Bin> bins_;
  double width_ = 1;
};

std::string charts_of(const Path& metrics) {
  constexpr std::string_view kInitial = "initial_";
  std::map<std::string, Curve> curves;
  std::ifstream lines(metrics);
  for (std::string line; std::getline(lines, line);) {
    const Json step = Json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (!step.contains("step") || !step["step"].is_number()) continue;
    for (const auto& [name, value] : step.items()) {
      if (value.is_number() && name.starts_with(kInitial))
        curves[name.substr(kInitial.size())].add(step["step"].get<double>() - 1, value);
    }
    for (const auto& [name, value] : step.items()) {
      if (value.is_number()) curves[name].add(step["step"], value);
    }
  }
  const auto beside_held_out = [&](const char* title, const std::string& name) {
    const Series training = curves[name].series("training");
    Series held_out = curves["eval_" + name].series("held out");
    held_out.dots = true;
    if (name != "loss" && training.points.empty() && held_out.points.empty()) return std::string();
    return line_chart(title, {training, held_out}, /*from_zero=*/false);
  };
  std::vector<Series> rewards;
  for (const auto& [name, curve] : curves) {
    if (name.starts_with("rewards/"))
      rewards.push_back(curve.series(name.substr(name.find('/') + 1)));
  }
  return beside_held_out("Reward", "reward") +
         (rewards.size() > 1 ? line_chart("Each reward", rewards, false) : "") +
         beside_held_out("Share of prompts with no signal", "frac_reward_zero_std") +
         beside_held_out("Tokens in an answer", "mean_completion_length") +
         beside_held_out("Share of answers cut off", "frac_cut_off") +
         beside_held_out("Entropy", "entropy") + beside_held_out("KL to the reference", "kl") +
         beside_held_out("Loss", "loss") + beside_held_out("Token accuracy", "token_accuracy") +
         beside_held_out("Reward margin", "reward_margin") +
         beside_held_out("Reward accuracy", "reward_accuracy") +
         line_chart("Learning rate", {curves["lr"].series("")}, true) +
         line_chart("Gradient norm, before clipping", {curves["grad_norm"].series("")}, true) +
         line_chart("Throughput, in tokens a second", {curves["tokens_per_s"].series("")}, true) +
         line_chart("Peak memory of a rank, in GiB",
                    {curves["peak_reserved_bytes"].series("all", 0x1p30),
                     curves["peak_memory_bytes"].series("model state", 0x1p30)},
                    true);
}

std::string breakdown_figure(const std::optional<Breakdown>& time) {
  const std::string caption =
      "<figure><figcaption>Time breakdown of a step, on rank 0</figcaption>";
  if (!time) return caption + "<p>No step was measured.</p></figure>\n";
  const double rest =
      time->step - time->compute - time->communication - time->optimizer - time->data;
  std::string bar;
  std::string rows;
  int index = 0;
  for (const auto& [name, seconds] : {std::pair("compute", time->compute),
                                      {"exposed communication", time->communication},
                                      {"optimizer", time->optimizer},
                                      {"data", time->data},
                                      {"other", std::max(rest, 0.0)}}) {
    bar += formatted(R"(<div class="s{}" style="flex:{:.4f}"></div>)", index,
                     100 * seconds / time->step);
    rows += formatted(
        R"(<tr><th><span class="s{}">&#9632;</span> {}<td align="right">{:.1f} ms<td align="right" width="60">{:.0f}%)",
        index++, name, 1e3 * seconds, 100 * seconds / time->step);
  }
  return formatted("{}<div class=\"bar\">{}</div><table>{}</table></figure>\n", caption, bar, rows);
}

std::string text_of(const Json& prompt) {
  if (!prompt.is_array()) return prompt.is_string() ? prompt.get<std::string>() : "";
  std::vector<std::string> turns;
  for (const Json& turn : prompt)
    turns.push_back(turn.is_object() && turn.contains("content") && turn["content"].is_string()
                        ? formatted("{}: {}", as_typed(turn.value("role", Json())),
                                    turn["content"].get<std::string>())
                        : turn.dump());
  return join(turns, "\n");
}

// The best and the worst answer to each of the first few prompts.
std::string answers_table(std::span<const Json> lines) {
  constexpr int kShownPrompts = 4;
  if (lines.empty()) return "";
  std::string html =
      formatted("<h2>Answers in step {}</h2>\n<table>", lines.front()["step"].dump());
  for (int shown = 0; shown < kShownPrompts && !lines.empty(); ++shown) {
    const Json& ids = lines.front()["prompt_ids"];
    const std::span group(lines.begin(), std::ranges::find_if(lines, [&](const Json& line) {
                            return line["prompt_ids"] != ids;
                          }));
    const auto [worst, best] = std::ranges::minmax_element(
        group, {}, [](const Json& line) { return line.value("advantage", 0.0); });
    html += formatted("<tr><th>Prompt<td>{}\n", escaped(text_of(group.front()["prompt"])));
    for (const Json* line : std::set<const Json*, std::greater<>>{&*best, &*worst}) {
      html += formatted("<tr><th>{}<td>{}\n",
                        line->contains("reward")
                            ? formatted("Reward {:.3g}", line->value("reward", 0.0))
                            : "Answer",
                        escaped(line->value("completion", "")));
    }
    lines = lines.subspan(group.size());
  }
  return html + "</table>\n";
}

}  // namespace

std::string render_report(const RunFacts& facts, const Path& metrics) {
  std::string rows;
  for (const auto& [name, value] : facts.rows)
    rows += formatted("<tr><th>{}<td>{}\n", escaped(name), escaped(value));
  return formatted(R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{0}</title><style>{1}</style>
<h1>{0}</h1>
<table>{2}</table>
<main>{3}{4}</main>
{6}<details><summary>The config, as resolved</summary><pre>{5}</pre></details>
)",
                   escaped(facts.title), kStyle, rows, charts_of(metrics),
                   breakdown_figure(facts.breakdown), escaped(indented(facts.config)),
                   answers_table(facts.completions));
}

}  // namespace zerotrain
