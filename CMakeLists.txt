cmake_minimum_required(VERSION 3.25)
project(zerotrain VERSION 0.2.0 LANGUAGES CXX)

set(ZEROTRAIN_CUDA AUTO CACHE STRING "Build the CUDA path: ON, OFF, or AUTO (if nvcc and LibTorch allow)")
option(ZEROTRAIN_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(ZEROTRAIN_WERROR "Treat warnings in our sources as errors" ${PROJECT_IS_TOP_LEVEL})
option(ZEROTRAIN_UNITY "Compile sources in groups until they are edited" ON)
set(ZEROTRAIN_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
# The time goes to the kernels, which ask for -O3 themselves. The rest only compiles slower with it.
string(REPLACE -O3 -O1 CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

include(GNUInstallDirs)
include(cmake/LibTorch.cmake)
include(cmake/Cuda.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Arrow.cmake)
include(cmake/Layers.cmake)

# Lowest first: a layer may use only those before it.
foreach(folder core device kernels comm text zero engine models hub data checkpoint generation objectives runtime
               api cli)
  add_subdirectory(${folder})
endforeach()
include(cmake/Install.cmake)
include(cmake/Python.cmake)

if(ZEROTRAIN_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(benchmarks)
  add_subdirectory(examples)
endif()
