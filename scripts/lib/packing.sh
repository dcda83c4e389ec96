# shellcheck shell=bash disable=SC2154
# What scripts/gpu-check takes to a machine with no network. Source setup.sh first.

packed_targets=(zerotrain device_test kernels_test comm_test example_custom_model example_distill example_finetune plain_spiral
  kernel_trace simulator)

# Static, so that they need nothing from the other machine. GoogleTest is built there from source.
pack_libraries() {
  local lib deps=$packed/deps
  lib=/usr/lib/$(gcc -print-multiarch)
  mkdir -p "$deps"/{include,lib,share/cmake}
  cp -r /usr/include/{nlohmann,CLI,gloo,pcre2.h,utf8proc.h,xxhash.h,zlib.h,zconf.h,zstd.h,zstd_errors.h,yaml-cpp} "$deps/include"
  cp -r /usr/share/cmake/{nlohmann_json,CLI11} "$deps/share/cmake"
  cp "$lib"/lib{pcre2-8,utf8proc}.a "$deps/lib"
  # Debian's static ones cannot go into a shared library.
  cp -L "$lib"/lib{z,zstd}.so{,.1} "$lib"/libyaml-cpp.so* "$deps/lib"
  cp -r /usr/src/googletest "$deps/googletest"
}

# They name no folder of this machine, and do not need libcurl.
pack_binaries() {
  local build_dir=$root/build-packed
  ARROW_ROOT="" TORCH_ROOT=$(oldest_torch) build "${packed_targets[*]}" -DZEROTRAIN_CUDA=ON "-DCMAKE_PREFIX_PATH=$packed/deps" \
    -DCMAKE_SKIP_RPATH=ON -DCMAKE_DISABLE_FIND_PACKAGE_CURL=ON
  cp -r "$build_dir/bin" "$packed"
  cp "$build_dir/lib/libzerotrain.so.0" "$packed/bin"
  cp "$packed"/deps/lib/libyaml-cpp.so.* "$packed/bin"
  strip "$packed"/bin/*
}

# The 4-bit tests' oracle, which few machines have. They use its CPU half only.
pack_oracles() {
  local site
  site=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  mkdir -p "$packed/python"
  (cd "$site" && tar -c --exclude='libbitsandbytes_[!c]*' --exclude='libbitsandbytes_cuda*' --exclude=__pycache__ bitsandbytes*) |
    tar -x -C "$packed/python"
}

pack() {
  install_build_tools
  install_oracles
  rm -rf "$packed"
  pack_libraries
  pack_binaries
  pack_oracles
  say "packed $(du -sh --apparent-size "$packed" | cut -f1) into $packed"
}

# As on a machine that has only the clone, the pack, and a Python with torch 2.11 and the oracles. It
# fails if anything is installed or built there.
rehearse_pack() {
  local bare torch status=0
  bare=$(mktemp -d)
  torch=$(oldest_torch)
  mkdir "$bare/clone"
  (cd "$root" && git ls-files -z --cached --others --exclude-standard | tar -c --null -T - .packed) | tar -x -C "$bare/clone"
  env -i HOME="$bare" PATH="$cache/env/bin:/usr/bin:/bin" PYTHONPATH="$(dirname "$torch")" PIP_NO_INDEX=1 \
    "$bare/clone/scripts/simulated-gpu" --gpus 1 --capability 90 -- \
    "$bare/clone/scripts/gpu-check" --report "$root/out/gpu-rehearsal.md" "$@" || status=$?
  if [[ -e $bare/.cache/zerotrain/env || -e $bare/clone/build-gpu ]]; then
    say "the pack was not enough"
    status=1
  fi
  rm -rf "$bare"
  return "$status"
}

use_packed_oracles() {
  if ! "$python" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("bitsandbytes"))'; then
    export PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}$packed/python
  fi
}

build_offline() {
  local options=(-DZEROTRAIN_CUDA=ON -DZEROTRAIN_WERROR=OFF -DFETCHCONTENT_FULLY_DISCONNECTED=ON)
  if [[ -d $packed ]]; then
    options+=("-DCMAKE_PREFIX_PATH=$packed/deps" -DCMAKE_DISABLE_FIND_PACKAGE_GTest=ON
      "-DFETCHCONTENT_SOURCE_DIR_GOOGLETEST=$packed/deps/googletest")
  fi
  ARROW_ROOT=${ARROW_ROOT:-} configure "${options[@]}" && cmake --build "$build_dir" --parallel "$cores"
}
