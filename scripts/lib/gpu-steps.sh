# shellcheck shell=bash disable=SC2034,SC2154
# The steps of scripts/gpu-check, in the order of their worth. Source setup.sh first.

# Name, group, limit in seconds, title. Each of the first three groups takes under ten minutes.
steps=(
  doctor first 30 "Doctor"
  kernels first 50 "Streams and kernels"
  parity first 70 "Parity with PyTorch in bf16"
  speed first 90 "Speed of a 1.5B model"
  profile second 180 "Time by kernel"
  lora second 120 "LoRA"
  nf4 second 120 "A 4-bit base"
  generate second 120 "Generation"
  families second 120 "Experts, DeltaNet and Gemma 4"
  ranks third 240 "Several ranks"
  killed-peer third 90 "A killed peer"
  sanitizer third 240 "Kernels under compute-sanitizer"
  all-tests long 2400 "Every GPU test"
  overlap long 300 "Copies hidden behind backward"
  peers long 900 "Speed beside DeepSpeed and FSDP2"
  ragged long 580 "The same on ragged samples, one at a time"
)
skipped_status=77

skip() {
  echo "SKIPPED: $*"
  exit "$skipped_status"
}

count_gpus() {
  local all
  all=$(nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU' || true)
  if ((all > 0)) && [[ -v CUDA_VISIBLE_DEVICES ]]; then
    tr , '\n' <<<"$CUDA_VISIBLE_DEVICES" | grep -c . || true
  else
    echo "$all"
  fi
}

is_simulated() { [[ $(nvidia-smi --list-gpus) == *Simulated* ]]; }

need_real() {
  if is_simulated; then skip "$1 needs a real card"; fi
  command -v "$1" >/dev/null || skip "$1 is not installed"
}

# gpu_tests FILE [PYTEST ARGUMENT...]
gpu_tests() {
  local log status=0
  log=$(mktemp)
  "$python" -m pytest -m gpu -rs --maxfail=10 "tests/e2e/$1" "${@:2}" | tee "$log" || status=$?
  # pytest is content when every test is skipped.
  if ((status == 0)) && ! grep -qE '[0-9]+ passed' "$log"; then status=$skipped_status; fi
  rm "$log"
  return "$status"
}

bench=("$build_dir/bin/zerotrain" bench --shape 1.5b --nproc 1 --dtype bf16 --seq-len 2048 --micro-batch 4 --json)

step_doctor() { "$build_dir/bin/zerotrain" doctor; }

step_kernels() {
  "$build_dir/bin/device_test" --gtest_brief=1 --gtest_filter='Stream*'
  "$build_dir/bin/kernels_test" --gtest_brief=1 --gtest_filter='All/*:Gpu*'
}

step_parity() { gpu_tests zero/test_parity.py -k 'real_head_sizes and 128 and bf16'; }

step_speed() {
  if is_simulated; then bench=("$build_dir/bin/simulated_gpu" --gpus 1 --no-values -- "${bench[@]}"); fi
  "${bench[@]}" | tee /dev/stderr | grep -c '"fits": true' >/dev/null
}

step_profile() {
  need_real ncu
  "$python" benchmarks/kernel_times.py -- "${bench[@]}" --steps 1 --peak-tflops 1000
}

step_lora() { gpu_tests models/test_lora.py --full -k 'matches_peft and llama and 3-grid and 1x1 and plain'; }

step_nf4() { gpu_tests models/test_lora.py --full -k 'matches_peft and llama and 3-grid and 1x1 and nf4'; }

step_families() {
  gpu_tests models/test_families.py -k 'newer_layers_in_bf16' && gpu_tests models/test_delta_net.py -k long
}

step_generate() { gpu_tests models/test_families.py -k generation; }

# On one card, NCCL must take the two ranks for different hosts.
step_ranks() {
  local gpus ranks rank pids=() sharing
  gpus=$(count_gpus)
  ranks=$((gpus > 1 ? gpus : 2))
  for ((rank = 0; rank < ranks; ++rank)); do
    sharing=()
    if ((ranks > gpus)); then sharing=("NCCL_HOSTID=rank-$rank" NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1); fi
    env "${sharing[@]}" RANK="$rank" WORLD_SIZE="$ranks" MASTER_PORT=29533 \
      "$build_dir/bin/comm_test" --gtest_brief=1 --gtest_filter='Contract/*' &
    pids+=($!)
  done
  for pid in "${pids[@]}"; do wait "$pid"; done
  gpu_tests "" -k 'test_fp32_accumulation or (test_a_run_moves_between_grids and llama)'
}

step_killed_peer() { gpu_tests runtime/test_failures.py; }

step_sanitizer() {
  need_real compute-sanitizer
  local tool
  for tool in memcheck racecheck synccheck; do
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$tool" --error-exitcode 1 --kernel-name kns=zerotrain \
      "$build_dir/bin/kernels_test" --gtest_brief=1 --gtest_filter='Gpu.StartUpFindsNoFaultyKernel'
  done
}

step_all_tests() {
  local workers=()
  if "$python" -c 'import xdist' 2>/dev/null; then workers=(-n "$(((cores + 2) / 3))"); fi
  gpu_tests "" "${workers[@]}"
}

step_overlap() {
  if is_simulated; then skip "it measures time"; fi
  "$python" benchmarks/overlap.py --device cuda
}

step_peers() {
  if is_simulated; then skip "it measures time"; fi
  "$python" benchmarks/throughput.py --device cuda --ranks "$(count_gpus)" --shape qwen2.5-0.5b --length 1024 --micro-batch 8
}

step_ragged() {
  if is_simulated; then skip "it measures time"; fi
  "$python" benchmarks/ragged.py --device cuda --ranks "$(count_gpus)" --shape qwen2.5-1.5b --median 550 --length 5120
}
