# Compiler settings for our own sources, and the function that declares a layer.

add_library(zerotrain_options INTERFACE)
target_include_directories(zerotrain_options INTERFACE ${PROJECT_SOURCE_DIR})
set(warnings -Wall -Wextra -Wshadow -Wnon-virtual-dtor -Wno-missing-field-initializers)
target_compile_options(zerotrain_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${warnings}>")
if(ZEROTRAIN_WERROR)
  target_compile_options(zerotrain_options INTERFACE
    $<$<COMPILE_LANGUAGE:CXX>:-Werror> $<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # GCC 12 reports overlapping copies inside std::string's operator+ (GCC bug 105651).
  target_compile_options(zerotrain_options INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Wno-restrict>)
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
  target_link_libraries(zerotrain_${name} PUBLIC ${layer_USES} PRIVATE zerotrain_options ${layer_LIBRARIES})
endfunction()
