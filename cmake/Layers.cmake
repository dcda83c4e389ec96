# Compiler settings for our own sources, and the function that declares a layer.

# All that a user of the public API gets.
add_library(zerotrain_public INTERFACE)
set_target_properties(zerotrain_public PROPERTIES EXPORT_NAME headers)
target_include_directories(zerotrain_public INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(zerotrain_public INTERFACE cxx_std_20)
target_link_libraries(zerotrain_public INTERFACE zerotrain::libtorch)

add_library(zerotrain_options INTERFACE)
target_include_directories(zerotrain_options INTERFACE ${PROJECT_SOURCE_DIR})
target_link_libraries(zerotrain_options INTERFACE zerotrain_warnings)

add_library(zerotrain_warnings INTERFACE)
set(warnings -Wall -Wextra -Wshadow -Wnon-virtual-dtor -Wno-missing-field-initializers)
target_compile_options(zerotrain_warnings INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${warnings}>")
if(ZEROTRAIN_WERROR)
  target_compile_options(zerotrain_warnings INTERFACE
    $<$<COMPILE_LANGUAGE:CXX>:-Werror> $<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # GCC 12 reports overlapping copies inside std::string's operator+ (GCC bug 105651).
  target_compile_options(zerotrain_warnings INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Wno-restrict>)
endif()

if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  # libstdc++ 12's own stable_sort calls a function that it has deprecated.
  target_compile_options(zerotrain_warnings INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Wno-deprecated-declarations>)
endif()

if(ZEROTRAIN_SANITIZE)
  add_compile_options(-fsanitize=${ZEROTRAIN_SANITIZE} -fno-sanitize-recover=all -g1 -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${ZEROTRAIN_SANITIZE})
  if(ZEROTRAIN_SANITIZE MATCHES address AND CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
    set(zerotrain_fuzzes ON)
    add_compile_options(-fsanitize=fuzzer-no-link)
  endif()
endif()

# For the few files outside kernels/cpu whose loops run over every byte or token.
function(zerotrain_hot_sources)
  set_source_files_properties(${ARGN} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
endfunction()

# zerotrain_layer(<name> SOURCES <file>... USES <layer>... LIBRARIES <private dependency>...)
function(zerotrain_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 layer "" "" "SOURCES;USES;LIBRARIES")
  list(TRANSFORM layer_USES PREPEND zerotrain_)
  add_library(zerotrain_${name} STATIC ${layer_SOURCES})
  target_link_libraries(zerotrain_${name} PUBLIC zerotrain_public ${layer_USES} PRIVATE zerotrain_options ${layer_LIBRARIES})
endfunction()
