# Small libraries: the system's copy if there is one, else a pinned download.
# fmt is the copy that LibTorch ships, since its headers would shadow any other.

include(FetchContent)
find_package(Threads REQUIRED)
# Our kernels share LibTorch's thread pool, so they link the OpenMP runtime that it ships.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND EXISTS ${torch_dir}/lib/libgomp.so.1)
  set(OpenMP_gomp_LIBRARY ${torch_dir}/lib/libgomp.so.1 CACHE FILEPATH "" FORCE)
endif()
find_package(OpenMP REQUIRED COMPONENTS CXX)

# Builds `name` from its release archive. Further arguments go to FetchContent_Declare.
macro(zerotrain_fetch name url sha256)
  FetchContent_Declare(${name} URL ${url} URL_HASH SHA256=${sha256} DOWNLOAD_EXTRACT_TIMESTAMP ON SYSTEM ${ARGN})
  FetchContent_MakeAvailable(${name})
endmacro()

# Defines the target `name` if the system has this header and library.
function(zerotrain_find_c_library name header library)
  find_path(${name}_INCLUDE_DIR ${header})
  find_library(${name}_LIBRARY ${library})
  if(${name}_INCLUDE_DIR AND ${name}_LIBRARY)
    add_library(${name} INTERFACE IMPORTED)
    target_include_directories(${name} INTERFACE ${${name}_INCLUDE_DIR})
    target_link_libraries(${name} INTERFACE ${${name}_LIBRARY})
  endif()
endfunction()

find_package(nlohmann_json 3.11 QUIET)
if(NOT nlohmann_json_FOUND)
  zerotrain_fetch(nlohmann_json https://github.com/nlohmann/json/archive/refs/tags/v3.11.3.tar.gz
                  0d8ef5af7f9794e3263480193c491549b2ba6cc74bb018906202ada498a79406)
endif()

find_package(CLI11 2.1 QUIET)
if(NOT CLI11_FOUND)
  zerotrain_fetch(CLI11 https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.4.2.tar.gz
                  f2d893a65c3b1324c50d4e682c0cdc021dd0477ae2c048544f39eed6654b699a)
endif()

zerotrain_find_c_library(pcre2-8-static pcre2.h pcre2-8)
if(NOT TARGET pcre2-8-static)
  set(PCRE2_BUILD_PCRE2GREP OFF CACHE BOOL "")
  set(PCRE2_BUILD_TESTS OFF CACHE BOOL "")
  set(PCRE2_SUPPORT_JIT ON CACHE BOOL "")
  set(PCRE2_STATIC_PIC ON CACHE BOOL "")
  zerotrain_fetch(pcre2 https://github.com/PCRE2Project/pcre2/releases/download/pcre2-10.44/pcre2-10.44.tar.bz2
                  d34f02e113cf7193a1ebf2770d3ac527088d485d4e047ed10e5d217c6ef5de96)
endif()

zerotrain_find_c_library(utf8proc utf8proc.h utf8proc)
if(NOT TARGET utf8proc)
  set(UTF8PROC_INSTALL OFF CACHE BOOL "")
  zerotrain_fetch(utf8proc https://github.com/JuliaStrings/utf8proc/archive/refs/tags/v2.10.0.tar.gz
                  6f4f1b639daa6dca9f80bc5db1233e9cbaa31a67790887106160b33ef743f136)
endif()

zerotrain_find_c_library(zlibstatic zlib.h z)
if(NOT TARGET zlibstatic)
  set(ZLIB_BUILD_EXAMPLES OFF CACHE BOOL "")
  set(SKIP_INSTALL_ALL ON)
  zerotrain_fetch(zlib https://github.com/madler/zlib/releases/download/v1.3.1/zlib-1.3.1.tar.gz
                  9a93b2b7dfdac77ceba5a558a580e74667dd6fede4585b91eefb60f03b72df23)
endif()

zerotrain_find_c_library(libzstd_static zstd.h zstd)
if(NOT TARGET libzstd_static)
  set(ZSTD_BUILD_PROGRAMS OFF CACHE BOOL "")
  set(ZSTD_BUILD_SHARED OFF CACHE BOOL "")
  set(ZSTD_BUILD_TESTS OFF CACHE BOOL "")
  zerotrain_fetch(zstd https://github.com/facebook/zstd/releases/download/v1.5.7/zstd-1.5.7.tar.gz
                  eb33e51f49a15e023950cd7825ca74a4a2b43db8354825ac24fc1b7ee09e6fa3 SOURCE_SUBDIR build/cmake)
endif()

zerotrain_find_c_library(yaml-cpp yaml-cpp/yaml.h yaml-cpp)
if(NOT TARGET yaml-cpp)
  set(YAML_CPP_BUILD_TOOLS OFF CACHE BOOL "")
  set(YAML_CPP_INSTALL OFF CACHE BOOL "")
  set(YAML_BUILD_SHARED_LIBS OFF CACHE BOOL "")
  zerotrain_fetch(yaml_cpp https://github.com/jbeder/yaml-cpp/archive/refs/tags/yaml-cpp-0.9.0.tar.gz
                  25cb043240f828a8c51beb830569634bc7ac603978e0f69d6b63558dadefd49a)
endif()

# Used as a single header.
find_path(XXHASH_INCLUDE_DIR xxhash.h)
if(NOT XXHASH_INCLUDE_DIR)
  zerotrain_fetch(xxhash https://github.com/Cyan4973/xxHash/archive/refs/tags/v0.8.2.tar.gz
                  baee0c6afd4f03165de7a4e67988d16f0f2b257b51d0e3cb91909302a26a79c4)
  set(XXHASH_INCLUDE_DIR ${xxhash_SOURCE_DIR})
endif()

if(ZEROTRAIN_TESTS)
  find_package(GTest QUIET)
  if(NOT GTest_FOUND)
    set(INSTALL_GTEST OFF CACHE BOOL "")
    zerotrain_fetch(googletest https://github.com/google/googletest/archive/refs/tags/v1.14.0.tar.gz
                    8ad598c73ad796e0d8280b082cebd82a630d73e73cd3c70057938a6501bba5d7)
  endif()
endif()

# Optional. Without libcurl, or OpenSSL for the downloads' hashes, hub names resolve from the cache only.
find_package(CURL QUIET)
find_package(OpenSSL QUIET COMPONENTS Crypto)
# Optional. Gloo's code is inside libtorch_cpu, so only the headers are wanted: linking a second
# copy crashes.
find_path(GLOO_INCLUDE_DIR gloo/algorithm.h HINTS ${torch_dir}/include)
