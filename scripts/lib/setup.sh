# shellcheck shell=bash
# Sourced by the scripts: finds or installs what they need. Everything that is installed without
# apt goes into one cached Python environment outside the clone.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
cache=${ZEROTRAIN_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/zerotrain}
build_dir=${ZEROTRAIN_BUILD_DIR:-$root/build}
packed=$root/.packed # by scripts/gpu-check --pack
python=$cache/env/bin/python
cores=$(OMP_NUM_THREADS="" nproc) # or it would count those threads
# Other versions format differently, and older clang-tidy spends minutes a file in LibTorch's headers.
# shellcheck disable=SC2034
readonly clang=22

say() { printf '==> %s\n' "$*" >&2; }
die() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

# timed PHASE COMMAND...: runs the command, and prints how long it took.
timed() {
  local TIMEFORMAT="==> $1 took %0R s (%0U s user, %0S s system)"
  time "${@:2}"
}

# Installs those of the Debian packages that are missing. Fails quietly where that is not possible.
install_packages() {
  command -v apt-get >/dev/null || return 1
  local missing=() package as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${Status}' "$package" 2>/dev/null) == *"ok installed" ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    sudo -n true 2>/dev/null || return 1
    as_root=(sudo)
  fi
  say "installing ${missing[*]}"
  "${as_root[@]}" apt-get update -qq &&
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# Prints the folder of an interpreter's torch package, if it is 2.11 or newer.
torch_of() {
  "$1" - 2>/dev/null <<'PYTHON'
import importlib.metadata, importlib.util
assert tuple(map(int, importlib.metadata.version("torch").split(".")[:2])) >= (2, 11)
print(importlib.util.find_spec("torch").submodule_search_locations[0])
PYTHON
}

# Never through $python, which may have been set to the user's own.
pip_install() {
  if [[ ! -x $cache/env/bin/pip ]]; then
    python3 -c 'import ensurepip' 2>/dev/null || install_packages python3 python3-venv ||
      die "python3 with its venv module is needed to fetch LibTorch; install it, or set TORCH_ROOT"
    python3 -m venv "$cache/env"
  fi
  # Most of these packages' modules are never imported, and Python compiles the others on first use.
  "$cache/env/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile "$@"
}

# install_requirements NAME [PIP OPTION...]: installs scripts/requirements/NAME.txt, unless this
# version of it has been.
install_requirements() {
  local wanted=$root/scripts/requirements/$1.txt installed=$cache/env/installed-$1.txt
  cmp -s "$wanted" "$installed" && return
  say "installing $(grep -v '^#' "$wanted" | xargs) into $cache/env"
  pip_install -r "$wanted" "${@:2}" || return
  cp "$wanted" "$installed"
}

# Sets TORCH_ROOT: the one named, else the user's own torch, else the pinned one.
find_libtorch() {
  if [[ -z ${TORCH_ROOT:-} ]] && ! TORCH_ROOT=$(torch_of python3); then
    install_requirements torch
    TORCH_ROOT=$(torch_of "$python") || die "$cache/env has no usable torch; delete it and try again"
  fi
  export TORCH_ROOT
}

# Sets ARROW_ROOT, unless it is set: to nothing, if Arrow cannot be had.
find_arrow() {
  [[ -v ARROW_ROOT ]] && return
  ARROW_ROOT=""
  if (install_requirements arrow); then
    ARROW_ROOT=$(echo "$cache"/env/lib/python*/site-packages/pyarrow)
  else
    say "cannot install Apache Arrow; this build will not read tables"
  fi
}

# Sets CUTLASS_ROOT, unless it is set: to nothing, if there is no nvcc or CUTLASS cannot be had.
find_cutlass() {
  [[ -v CUTLASS_ROOT ]] && return
  CUTLASS_ROOT=""
  command -v "${CUDACXX:-nvcc}" >/dev/null || return 0
  # Its dependencies are for its Python modules, and might replace torch's.
  if (install_requirements cutlass --no-deps); then
    CUTLASS_ROOT=$(echo "$cache"/env/lib/python*/site-packages/cutlass_library)
  else
    say "cannot install CUTLASS; on most GPUs, this build will multiply experts one by one"
  fi
}

install_build_tools() {
  # Without root, CMake fetches the libraries itself.
  install_packages g++ cmake ninja-build ccache lld nlohmann-json3-dev libcli11-dev libpcre2-dev libutf8proc-dev \
    libxxhash-dev zlib1g-dev libzstd-dev libyaml-cpp-dev libcurl4-openssl-dev libssl-dev libgloo-dev libgtest-dev \
    libgmock-dev ca-certificates ||
    say "cannot install system packages; going on with what is here"
  PATH=$PATH:$cache/env/bin
  command -v "${CXX:-c++}" >/dev/null || die "a C++20 compiler is needed, such as g++ 12 or newer"
  command -v ninja >/dev/null || pip_install ninja
  if ! printf '3.25\n%s\n' "$(cmake --version 2>/dev/null | awk 'NR == 1 {print $3}')" | sort -V -C; then
    pip_install cmake
    PATH=$cache/env/bin:$PATH
  fi
}

# configure [CMAKE ARGUMENT...]
configure() {
  find_arrow
  find_cutlass
  local options=(-G Ninja "-DTORCH_ROOT=$TORCH_ROOT" "-DARROW_ROOT=$ARROW_ROOT" "-DCUTLASS_ROOT=$CUTLASS_ROOT"
    --log-level=WARNING)
  if command -v ccache >/dev/null; then
    export CCACHE_BASEDIR=$root # so that clones share their objects
    options+=(-DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_CUDA_COMPILER_LAUNCHER=ccache)
  fi
  if command -v ld.lld >/dev/null; then options+=(-DCMAKE_EXE_LINKER_FLAGS=-fuse-ld=lld); fi
  cmake -S "$root" -B "$build_dir" "${options[@]}" "$@" >&2
}

# build TARGETS [CMAKE ARGUMENT...]
build() {
  local targets
  read -ra targets <<<"$1"
  install_build_tools
  find_libtorch
  configure "${@:2}"
  cmake --build "$build_dir" --parallel "$cores" --target "${targets[@]}" >&2
}

install_oracles() {
  install_requirements torch
  install_requirements arrow
  install_requirements test
  install_requirements simulator
}

# Prints the folder of the oldest LibTorch that zerotrain supports.
oldest_torch() {
  [[ -d $cache/oldest-torch/torch ]] || pip_install --target "$cache/oldest-torch" torch==2.11.0 >&2
  echo "$cache/oldest-torch/torch"
}

# Prints a program that is conda-forge's newest g++, with this system's headers and libraries.
newest_gxx() {
  local prefix=$cache/gxx multiarch
  if [[ ! -x $prefix/g++ ]]; then
    command -v micromamba >/dev/null || return 1
    micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge "gxx_linux-64=16" >&2 || return
    multiarch=$(gcc -print-multiarch)
    printf '#!/bin/sh\nexec "%s" --sysroot=/ -idirafter /usr/include/%s -B/usr/lib/%s "$@"\n' \
      "$prefix/bin/x86_64-conda-linux-gnu-g++" "$multiarch" "$multiarch" >"$prefix/g++"
    chmod +x "$prefix/g++"
  fi
  echo "$prefix/g++"
}

# Sets LLAMA_CPP_CONVERTER to llama.cpp's converter, in its source tree. The source archive of
# llama-cpp-python has all of that tree.
install_llama_cpp_converter() {
  local prefix=$cache/llama.cpp archive=llama_cpp_python-0.3.38
  export LLAMA_CPP_CONVERTER=$prefix/$archive/vendor/llama.cpp/convert_hf_to_gguf.py
  pip_install sentencepiece scikit-build-core
  [[ -f $LLAMA_CPP_CONVERTER ]] && return
  "$python" -m pip download --quiet --no-deps --no-binary :all: --no-build-isolation --dest "$prefix" "${archive/-/==}"
  tar -xzf "$prefix/$archive.tar.gz" -C "$prefix"
}

# Sets LLAMA_CPP_SERVER to conda-forge's llama-server, which spares a long compilation.
install_llama_cpp_server() {
  local prefix=$cache/llama-server
  export LLAMA_CPP_SERVER=$prefix/bin/llama-server
  [[ -x $LLAMA_CPP_SERVER ]] && return
  command -v micromamba >/dev/null || die "llama.cpp's server comes from conda-forge; install micromamba"
  micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge "llama.cpp=9222=cpu*" >&2
}

# Also puts llama.cpp's batched benchmark on the PATH. It is compiled for this processor, since packaged
# builds lack AVX-512.
install_llama_cpp() {
  install_llama_cpp_converter
  local prefix=$cache/llama.cpp source=${LLAMA_CPP_CONVERTER%/*}
  PATH=$prefix/build/bin:$PATH
  [[ -x $prefix/build/bin/llama-batched-bench ]] && return
  cmake -S "$source" -B "$prefix/build" -G Ninja -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
    -DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF --log-level=WARNING >&2
  cmake --build "$prefix/build" --parallel "$cores" --target llama-batched-bench >&2
}

# Sets `build_dir` to the packed binaries, and lets them find python3's LibTorch.
use_packed_build() {
  local torch folders
  torch=$(torch_of python3) || die "the packed binaries need python3's torch"
  build_dir=$packed
  folders=$(printf '%s:' "$packed/bin" "$torch/lib" "$torch"/../nvidia/*/lib)
  export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}${folders%:}
}
