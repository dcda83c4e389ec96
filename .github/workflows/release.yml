name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    # The wheel needs a C library no older than this system's.
    container: nvidia/cuda:13.0.1-devel-ubuntu22.04
    timeout-minutes: 90
    env:
      CXX: g++-12
      CUDAHOSTCXX: g++-12
    steps:
      - run: apt-get update -qq && apt-get install -y -qq git g++-12
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: scripts/release dist
        env:
          TAG: ${{ github.ref_name }}
      - uses: actions/upload-artifact@v4
        with:
          name: zerotrain-${{ github.ref_name }}
          path: dist
          if-no-files-found: error
