# Compiler settings for our own sources, and the function that declares a layer.

# All that a user of the public API gets.
add_library(zerotrain_public INTERFACE)
set_target_properties(zerotrain_public PROPERTIES EXPORT_NAME headers)
target_include_directories(zerotrain_public INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(zerotrain_public INTERFACE cxx_std_20)
target_link_libraries(zerotrain_public INTERFACE zerotrain::libtorch)

# For the tests and benchmarks, which may include anything.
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
  # GCC 12 reports overlapping copies inside std::string's operator+ (GCC bug 105651), and unset
  # members inside std::variant.
  target_compile_options(zerotrain_warnings INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-Wno-restrict;-Wno-maybe-uninitialized>")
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

# Most of a compile goes to instantiating the same templates, which a precompiled header does not
# save. So a folder's sources are compiled together, up to 32 at a time. One that is edited later leaves
# its group for good, and from then on is compiled alone.
function(zerotrain_compile_together target)
  if(NOT ZEROTRAIN_UNITY)
    return()
  endif()
  set(birth ${PROJECT_BINARY_DIR}/first-configured)
  if(NOT EXISTS ${birth})
    file(TOUCH ${birth})
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  # GCC takes a source that is included for a header.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)
  set(place 0)
  foreach(source IN LISTS ARGN)
    math(EXPR group "${place} / 32")
    math(EXPR place "${place} + 1")
    if(${birth} IS_NEWER_THAN ${CMAKE_CURRENT_SOURCE_DIR}/${source})
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
      set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
    endif()
  endforeach()
endfunction()

set(zerotrain_views ${PROJECT_BINARY_DIR}/layers)

# The public headers without LibTorch, of which they then see only its copy of fmt.
file(MAKE_DIRECTORY ${zerotrain_views}/fmt)
file(CREATE_LINK ${torch_dir}/include/fmt ${zerotrain_views}/fmt/fmt SYMBOLIC)
add_library(zerotrain_plain_headers INTERFACE)
target_include_directories(zerotrain_plain_headers INTERFACE ${PROJECT_SOURCE_DIR}/include)
target_include_directories(zerotrain_plain_headers SYSTEM INTERFACE ${zerotrain_views}/fmt)

# zerotrain_layer(<name> SOURCES <file>... USES <layer>... LIBRARIES <private dependency>...)
#
# A layer's include path has a link to its own folder, and those of the layers that it uses. So an
# include that points upwards is not found. LibTorch comes with the layer `device`.
function(zerotrain_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 layer "" "" "SOURCES;USES;LIBRARIES")
  list(TRANSFORM layer_USES PREPEND zerotrain_)
  file(RELATIVE_PATH folder ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR})
  get_filename_component(parent ${zerotrain_views}/${name}/${folder} DIRECTORY)
  file(MAKE_DIRECTORY ${parent})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${zerotrain_views}/${name}/${folder} SYMBOLIC)

  add_library(zerotrain_${name} STATIC ${layer_SOURCES})
  target_include_directories(zerotrain_${name} PUBLIC ${zerotrain_views}/${name})
  target_link_libraries(zerotrain_${name} PUBLIC zerotrain_plain_headers ${layer_USES}
                        PRIVATE zerotrain_warnings ${layer_LIBRARIES})
  zerotrain_compile_together(zerotrain_${name} ${layer_SOURCES})
  set_property(GLOBAL APPEND PROPERTY zerotrain_layers zerotrain_${name})
endfunction()
