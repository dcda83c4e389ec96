// Distils a frozen teacher, sharded at stage 3, into a tensor-parallel student. The two
// share a vocabulary, and may differ in all else. IDS is a file of token ids, as text:
//   example_distill TEACHER STUDENT IDS OUTPUT
#include <ATen/TensorOperators.h>
#include <zerotrain/engine.h>
#include <zerotrain/tokens.h>

#include <fstream>
#include <iostream>
#include <iterator>

namespace zt = zerotrain;

namespace {

constexpr size_t kLength = 32;

void distil(zt::World& world, const std::vector<std::string>& arguments) {
  const auto model = [](const std::string& name) {
    return zt::Settings().flag("model", name).flag("dtype", "fp32");
  };
  zt::Engine teacher(world, model(arguments[1]), zt::Mode::kFrozen);
  zt::Engine student(
      world, model(arguments[2]).flag("lr", 1e-3).set("tensor_parallel.autotp_size", world.size()));

  std::ifstream file(arguments[3]);
  const std::vector<int32_t> ids(std::istream_iterator<int32_t>(file), {});
  for (size_t first = 0; first + kLength <= ids.size(); first += kLength) {
    // The student is one replica, so every rank takes the same batch.
    const std::span tokens = std::span(ids).subspan(first, kLength);
    const zt::Batch batch = zt::logits_batch(std::array{zt::Sequence{tokens, tokens}});
    const at::Tensor teacher_log_probs = teacher.infer(batch)[0].log_softmax(1);
    const at::Tensor student_log_probs = student.forward(batch)[0].log_softmax(1);
    student.backward(
        (teacher_log_probs.exp() * (teacher_log_probs - student_log_probs)).sum(1).mean());
    const std::optional<zt::StepResult> result = student.step();
    if (result && world.rank() == 0) std::cout << result->loss << '\n';
  }
  student.export_model(arguments[4]);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 5) return 2;
  const std::vector<std::string> arguments(argv, argv + argc);
  zt::Observer quiet;
  const auto run = [&](zt::World& world) { distil(world, arguments); };
  const zt::Outcome outcome = zt::launch(zt::Settings().flag("nproc", 2), arguments, run, quiet);
  std::cerr << outcome.error;
  return outcome.exit_status;
}
