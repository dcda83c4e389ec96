# Sets `result` to those of the capabilities that this nvcc can compile for. The newest also gets
# PTX, which newer GPUs compile when the program first runs.
function(zerotrain_cuda_architectures result nvcc)
  execute_process(COMMAND ${nvcc} --list-gpu-code OUTPUT_VARIABLE listed COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "[0-9]+" known "${listed}")
  list(JOIN known "|" known)
  set(architectures ${ARGN})
  list(FILTER architectures INCLUDE REGEX "^(${known})$")
  list(POP_BACK architectures newest)
  list(TRANSFORM architectures APPEND -real)
  set(${result} ${architectures} ${newest} PARENT_SCOPE)
endfunction()
