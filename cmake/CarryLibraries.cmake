# A step of the wheel's installation. It copies the libraries that `program` needs, unless they are on
# every Linux system or come with torch. Their licence texts go to third-party-licenses/, with those of
# the headers `compiled_in` and of the source folders `downloads`.
cmake_policy(VERSION 3.25)
set(licenses ${CMAKE_INSTALL_PREFIX}/third-party-licenses)

function(output_of variable)
  execute_process(COMMAND ${ARGN} OUTPUT_VARIABLE output RESULT_VARIABLE status
                  OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(NOT status EQUAL 0)
    set(output "")
  endif()
  set(${variable} "${output}" PARENT_SCOPE)
endfunction()

# From the system's package that has this file.
function(install_license_of file)
  # A package may list it under /lib, which is a link to /usr/lib.
  string(REGEX REPLACE "^/usr/lib/" "*/lib/" pattern ${file})
  output_of(owner dpkg-query --search ${pattern})
  if(owner MATCHES "^([^:, ]+)")
    set(package ${CMAKE_MATCH_1})
    set(texts /usr/share/doc/${package}/copyright)
    if(EXISTS ${texts})
      # Debian keeps the long licences in one place, and only names them here.
      file(READ ${texts} text)
      string(REGEX MATCHALL "/usr/share/common-licenses/[A-Za-z0-9.-]*[A-Za-z0-9]" named "${text}")
      list(APPEND texts ${named})
    endif()
  else()
    output_of(package rpm --query --file ${file} --queryformat %{NAME})
    output_of(texts rpm --query --file ${file} --licensefiles)
    string(REPLACE "\n" ";" texts "${texts}")
  endif()
  foreach(text IN LISTS texts)
    if(EXISTS ${text})
      file(INSTALL ${text} DESTINATION ${licenses}/${package} FOLLOW_SYMLINK_CHAIN)
    endif()
  endforeach()
  if(NOT package OR NOT EXISTS ${licenses}/${package})
    message(WARNING "No licence text was found for ${file}. Add it before you pass this wheel on.")
  endif()
endfunction()

file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${program} RESOLVED_DEPENDENCIES_VAR carried
     PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread|resolv|z|gcc_s|stdc\\+\\+)\\.so"
                         "^lib(torch|c10|gomp|cudart|nccl)")
foreach(library IN LISTS carried)
  get_filename_component(name ${library} NAME)
  file(REAL_PATH ${library} contents)
  file(INSTALL ${contents} DESTINATION ${CMAKE_INSTALL_PREFIX}/lib RENAME ${name} TYPE FILE)
  install_license_of(${contents})
endforeach()

foreach(header IN LISTS compiled_in)
  if(NOT header MATCHES "-src/")
    install_license_of(${header})
  endif()
endforeach()

foreach(folder IN LISTS downloads)
  string(REGEX REPLACE "^.*/(.*)-src$" "\\1" package ${folder})
  file(GLOB texts ${folder}/LICEN[CS]E* ${folder}/COPYING*)
  file(INSTALL ${texts} DESTINATION ${licenses}/${package})
endforeach()
