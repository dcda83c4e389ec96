name: GPU

# Never on a push or a pull request: it runs code on a machine with GPUs that others share.
on:
  merge_group:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  check:
    runs-on: [self-hosted, linux]
    timeout-minutes: 150
    steps:
      - uses: actions/checkout@v4
      - name: Build
        timeout-minutes: 20
        run: scripts/gpu-check --build
      - name: Get a GPU
        id: gpu
        timeout-minutes: 65
        run: |
          build-gpu/bin/zerotrain train --dry-run --wait-for-gpus 60m 2>placement.txt || { cat placement.txt; exit 1; }
          echo "CUDA_VISIBLE_DEVICES=$(grep -o 'GPU-[0-9a-f-]*' placement.txt | paste -sd,)" >>"$GITHUB_ENV"
      - name: No GPU
        if: failure() && steps.gpu.outcome == 'failure'
        run: echo "::error::No GPU became free within an hour. No test ran, so this says nothing about the change."
      - name: Test
        id: test
        timeout-minutes: 60
        run: scripts/gpu-check first second third fourth profile peers ragged overlap all-tests
      - name: Tests failed
        if: failure() && steps.test.outcome == 'failure'
        run: echo "::error::The job had a GPU, and its tests failed or took more than an hour. See the report."
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: gpu-report
          path: out/gpu-report*
