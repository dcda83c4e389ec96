# shellcheck shell=bash disable=SC2034,SC2154
# The steps of scripts/gpu-check, in the order of their worth. Source setup.sh first.

# Name, group, limit in seconds, title. A group's limits add up to less than nine minutes.
steps=(
  doctor first 30 "Doctor"
  kernels first 50 "Streams and kernels"
  parity first 70 "Parity with PyTorch in bf16"
  speed first 380 "Speed of a 1.5B model, beside FSDP2"
  families second 130 "Grouped matmuls, DeltaNet and heads of 512"
  moe second 200 "Speed of MoE layers, beside FSDP2"
  hybrid second 200 "Speed of DeltaNet and gated attention, beside FSDP2"
  ranks third 240 "Several ranks"
  killed-peer third 90 "A killed peer"
  sanitizer third 200 "Kernels under compute-sanitizer"
  lora fourth 120 "LoRA"
  nf4 fourth 120 "A 4-bit base"
  generate fourth 170 "Generation, and its speed beside the limit of the bandwidth"
  dropout fourth 120 "Dropout"
  dense-kernels profile 170 "Time by kernel, of a 1.5B model"
  moe-kernels profile 140 "Time by kernel, of MoE layers"
  hybrid-kernels profile 220 "Time by kernel, of DeltaNet and gated attention"
  peers - 530 "Speed beside DeepSpeed and FSDP2"
  ragged - 530 "The same on ragged samples, one at a time"
  overlap - 300 "Copies hidden behind backward"
  all-tests - 2400 "Every GPU test"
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
  if is_simulated; then skip "$1 needs a real GPU"; fi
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

# race NAME [ARGUMENT...]: a benchmark of several contestants, which ends in time to print its table.
race() { "$python" "benchmarks/$1.py" --device cuda --time-limit $((step_limit - 15)) "${@:2}"; }

# beside_fsdp2 SHAPE [ARGUMENT...]. A rehearsal runs zerotrain alone at that size, with no arithmetic,
# and then a race that is small enough to compute. Triton's kernels cannot be simulated.
beside_fsdp2() {
  local options=(--ranks 1 --state-bits 16 --shape "$@")
  if is_simulated; then
    "$build_dir/bin/simulated_gpu" --gpus 1 --capability 90 --no-values -- \
      "$python" benchmarks/throughput.py --device cuda "${options[@]}" --steps 1 --only zerotrain-3
    options+=(--shape 50m --length 32 --micro-batch 2 --accumulation 2 --steps 2 --only zerotrain-3 fsdp2)
  fi
  race throughput "${options[@]}"
}

# time_kernels SHAPE [ARGUMENT...]: writes the whole table beside the report.
time_kernels() {
  if is_simulated; then skip "it measures time"; fi
  "$python" benchmarks/kernel_times.py --table "${report%.*}-$1.tsv" --shape "$@"
}

step_doctor() { "$build_dir/bin/zerotrain" doctor; }

step_kernels() {
  local status=0
  "$build_dir/bin/device_test" --gtest_brief=1 --gtest_filter='Stream*' || status=$?
  "$build_dir/bin/kernels_test" --gtest_brief=1 --gtest_filter='All/*:Gpu*:Fp8*' || status=$?
  return "$status"
}

step_parity() { gpu_tests zero/test_parity.py -k 'real_head_sizes and 128 and bf16'; }

# llmq's published settings for this shape on an H100.
step_speed() {
  beside_fsdp2 qwen2.5-1.5b --length 1024 --micro-batch 16 --accumulation 32 --steps 2 \
    --only zerotrain-3 fsdp2 fsdp2-compiled
}

step_moe() { beside_fsdp2 moe-layers --length 4096 --micro-batch 4 --only zerotrain-3 fsdp2; }

step_hybrid() {
  "$python" -c 'import fla' 2>/dev/null ||
    echo "flash-linear-attention is not installed, so FSDP2 runs transformers' slow fallback for DeltaNet"
  beside_fsdp2 hybrid-layers --length 2048 --micro-batch 4 --only zerotrain-3 fsdp2
}

step_dense_kernels() { time_kernels qwen2.5-1.5b --length 1024 --micro-batch 16; }

step_moe_kernels() { time_kernels moe-layers --length 4096 --micro-batch 4; }

step_hybrid_kernels() { time_kernels hybrid-layers --length 2048 --micro-batch 4; }

step_lora() { gpu_tests models/test_lora.py --full -k 'matches_peft and llama and 3-grid and 1x1 and plain'; }

step_nf4() { gpu_tests models/test_lora.py --full -k 'matches_peft and llama and 3-grid and 1x1 and nf4'; }

step_families() { gpu_tests device/test_published_sizes.py --full -k 'this_gpu and (moe or oss)'; }

step_dropout() { gpu_tests models/test_dropout.py; }

step_generate() {
  gpu_tests generation/test_generator.py -k 'bf16 or (each_family and (llama or qwen3.5-moe))' || return
  is_simulated || "$python" benchmarks/decoding.py
}

# On one GPU, NCCL must take the two ranks for different hosts.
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
  race throughput --ranks "$(count_gpus)" --shape qwen2.5-0.5b --length 1024 --micro-batch 8 --steps 15
}

step_ragged() {
  if is_simulated; then skip "it measures time"; fi
  race ragged --ranks "$(count_gpus)" --shape qwen2.5-1.5b --median 550 --length 5120
}
