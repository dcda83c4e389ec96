# The Python package: in the wheel it is the prefix of all else, and in a build it is made of links.

if(zerotrain_has_cuda)
  set(built_cuda ${cuda_major})
endif()
set(package ${PROJECT_BINARY_DIR}/python/zerotrain)
file(CONFIGURE OUTPUT ${package}/built-with.json CONTENT
     [[{"zerotrain": "@PROJECT_VERSION@", "torch": "@torch_MAJOR@.@torch_MINOR@", "cuda": "@built_cuda@"}]])

if(NOT SKBUILD)
  file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/python/zerotrain/*.py)
  foreach(source IN LISTS sources CMAKE_RUNTIME_OUTPUT_DIRECTORY)
    get_filename_component(name ${source} NAME)
    file(CREATE_LINK ${source} ${package}/${name} SYMBOLIC)
  endforeach()
  return()
endif()

if(NOT TARGET zerotrain_tables)
  message(FATAL_ERROR "The wheel needs Apache Arrow's headers. Run `pip install 'pyarrow==27.*'` first.")
endif()
install(FILES ${package}/built-with.json DESTINATION .)

# The wheel has no links, so the library has one name.
set_property(TARGET zerotrain_library PROPERTY VERSION)
set_property(TARGET zerotrain_library PROPERTY SOVERSION)

# Other packages lie beside this one. An RPATH, unlike a RUNPATH, also serves the carried libraries.
set(beside torch/lib pyarrow nvidia/cu${cuda_major}/lib nvidia/cuda_runtime/lib nvidia/nccl/lib)
list(TRANSFORM beside PREPEND $ORIGIN/../../)
foreach(target zerotrain zerotrain_library zerotrain_tables)
  set_target_properties(${target} PROPERTIES INSTALL_RPATH "$ORIGIN/../lib;${beside}" INSTALL_RPATH_USE_LINK_PATH OFF)
  target_link_options(${target} PRIVATE LINKER:--disable-new-dtags)
endforeach()

# The code of these is in our own binaries, if they are only headers or were built from a download.
set(compiled_in ${XXHASH_INCLUDE_DIR}/xxhash.h)
foreach(header nlohmann/json.hpp CLI/CLI.hpp)
  find_file(found ${header} NO_CACHE)
  if(found)
    list(APPEND compiled_in ${found})
  endif()
  unset(found)
endforeach()
if(cutlass_include_dir)
  file(GLOB texts ${cutlass_include_dir}/../LICENSE.txt
       ${cutlass_include_dir}/../../../nvidia_cutlass-*.dist-info/licenses/LICENSE.txt)
  install(FILES ${texts} DESTINATION third-party-licenses/cutlass)
endif()
file(GLOB downloads LIST_DIRECTORIES true ${FETCHCONTENT_BASE_DIR}/*-src)
install(CODE "
  set(program [[$<TARGET_FILE:zerotrain>]])
  set(compiled_in [[${compiled_in}]])
  set(downloads [[${downloads}]])")
install(SCRIPT cmake/CarryLibraries.cmake)
