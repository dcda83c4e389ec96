# Finds LibTorch and defines `zerotrain::libtorch`. Looks under TORCH_ROOT, then CMAKE_PREFIX_PATH,
# then in `zerotrain_torch_hint`, the `torch` package of pip's or PATH's Python, and what scripts/build
# installed. The installed CMake package includes this file too.
#
# LibTorch's own TorchConfig.cmake is not used: with a CUDA build of LibTorch it refuses to
# configure without nvcc, and it overrides the CUDA architectures.

set(TORCH_ROOT "$ENV{TORCH_ROOT}" CACHE PATH "The folder that holds LibTorch's include/ and lib/")

set(torch_hints ${TORCH_ROOT})
foreach(prefix IN LISTS CMAKE_PREFIX_PATH)
  # `torch.utils.cmake_prefix_path` names <root>/share/cmake.
  list(APPEND torch_hints ${prefix} ${prefix}/../..)
endforeach()
set(zerotrain_python python3)
if(SKBUILD AND Python_EXECUTABLE)
  set(zerotrain_python ${Python_EXECUTABLE})
endif()
execute_process(
  COMMAND ${zerotrain_python} -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE python_torch OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
file(GLOB cached_torch $ENV{ZEROTRAIN_CACHE}/env/lib/python*/site-packages/torch
     $ENV{XDG_CACHE_HOME}/zerotrain/env/lib/python*/site-packages/torch
     $ENV{HOME}/.cache/zerotrain/env/lib/python*/site-packages/torch)
find_path(torch_dir lib/libtorch_cpu.so PATHS ${torch_hints} ${zerotrain_torch_hint} ${python_torch} ${cached_torch} NO_DEFAULT_PATH NO_CACHE)
if(NOT torch_dir)
  message(FATAL_ERROR "LibTorch was not found. Pass -DTORCH_ROOT=DIR, or run scripts/build, which installs it.")
endif()
get_filename_component(torch_dir ${torch_dir} ABSOLUTE)

set(torch_api_include ${torch_dir}/include/torch/csrc/api/include)
foreach(part MAJOR MINOR)
  file(GLOB version_headers ${torch_dir}/include/torch/headeronly/version.h ${torch_api_include}/torch/version.h)
  foreach(header IN LISTS version_headers)
    file(STRINGS ${header} line REGEX "#define TORCH_VERSION_${part} ")
    if(line MATCHES "[0-9]+$")
      set(torch_${part} ${CMAKE_MATCH_0})
    endif()
  endforeach()
endforeach()
if("${torch_MAJOR}.${torch_MINOR}" VERSION_LESS 2.11)
  message(FATAL_ERROR "${torch_dir} holds LibTorch ${torch_MAJOR}.${torch_MINOR}; zerotrain needs 2.11 or newer.")
endif()
message(STATUS "LibTorch ${torch_MAJOR}.${torch_MINOR}: ${torch_dir}")

add_library(zerotrain::libtorch INTERFACE IMPORTED GLOBAL)
target_include_directories(zerotrain::libtorch INTERFACE ${torch_dir}/include ${torch_api_include})
target_link_libraries(zerotrain::libtorch INTERFACE ${torch_dir}/lib/libtorch_cpu.so ${torch_dir}/lib/libc10.so)
# LibTorch finds its own dependencies at run time.
target_link_options(zerotrain::libtorch INTERFACE LINKER:--allow-shlib-undefined)
