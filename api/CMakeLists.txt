zerotrain_layer(api
  SOURCES commands.cpp engine.cpp generation.cpp world.cpp
  USES public
  LIBRARIES zerotrain_commands)

# The library for other programs, with all the layers inside it.
add_library(zerotrain_library SHARED)
add_library(zerotrain::zerotrain ALIAS zerotrain_library)
set_target_properties(zerotrain_library PROPERTIES
  OUTPUT_NAME zerotrain EXPORT_NAME zerotrain VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}
  LINKER_LANGUAGE CXX LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
get_property(layers GLOBAL PROPERTY zerotrain_layers)
foreach(layer IN LISTS layers)
  target_sources(zerotrain_library PRIVATE $<TARGET_OBJECTS:${layer}>)
endforeach()
target_link_libraries(zerotrain_library PUBLIC zerotrain_public PRIVATE $<BUILD_INTERFACE:zerotrain_api>)
if(zerotrain_has_cuda)
  # LibTorch remembers whether it had its CUDA half when it was first asked, as by at::manual_seed. A
  # program may do that before it opens a GPU.
  target_link_libraries(zerotrain_library PRIVATE
    "-Wl,--push-state,--no-as-needed" ${torch_dir}/lib/libtorch_cuda.so "-Wl,--pop-state")
endif()
