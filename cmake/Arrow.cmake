# Apache Arrow's C++ libraries, as the pyarrow wheel has them, and defines `zerotrain::arrow` if they
# are there. Their names change with each major version, and the wheel has no CMake package.
set(arrow_soversion 2700)
set(ARROW_ROOT "$ENV{ARROW_ROOT}" CACHE PATH "The folder of pyarrow 27, which has include/ and libarrow.so.${arrow_soversion}")

execute_process(
  COMMAND ${zerotrain_python} -c "import importlib.util as u; print(u.find_spec('pyarrow').submodule_search_locations[0])"
  OUTPUT_VARIABLE python_arrow OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_path(arrow_dir libparquet.so.${arrow_soversion} HINTS ${ARROW_ROOT} ${torch_dir}/../pyarrow ${python_arrow}
          NO_DEFAULT_PATH NO_CACHE)
if(NOT arrow_dir)
  message(STATUS "Building without Apache Arrow: Parquet, Arrow, CSV, bzip2 and LZ4 files are refused")
  return()
endif()
add_library(zerotrain::arrow INTERFACE IMPORTED)
target_include_directories(zerotrain::arrow INTERFACE ${arrow_dir}/include)
target_link_libraries(zerotrain::arrow INTERFACE
  ${arrow_dir}/libparquet.so.${arrow_soversion} ${arrow_dir}/libarrow.so.${arrow_soversion})
