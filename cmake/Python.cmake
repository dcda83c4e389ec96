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

# It carries all that is neither theirs nor on every Linux system.
install(CODE [[
  file(GET_RUNTIME_DEPENDENCIES EXECUTABLES $<TARGET_FILE:zerotrain> RESOLVED_DEPENDENCIES_VAR carried
       PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread|resolv|z|gcc_s|stdc\\+\\+)\\.so"
                           "^lib(torch|c10|gomp|cudart|nccl)")
  foreach(library IN LISTS carried)
    get_filename_component(name ${library} NAME)
    file(REAL_PATH ${library} contents)
    file(INSTALL ${contents} DESTINATION ${CMAKE_INSTALL_PREFIX}/lib RENAME ${name} TYPE FILE)
  endforeach()
]])
