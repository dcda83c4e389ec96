# Writes the PTX of our kernels to ${OUTPUT}.ptx, and ptxas' report on it for each architecture
# that has prices to ${OUTPUT}.sm_NN.
execute_process(
  COMMAND ${NVCC} -std=c++17 -O3 -I${ROOT} -arch=compute_80 -ptx -MD -MF ${DEPFILE}
          -o ${OUTPUT}.ptx ${ROOT}/kernels/cuda/kernels.cu
  COMMAND_ERROR_IS_FATAL ANY)
foreach(architecture sm_80 sm_90)
  execute_process(
    COMMAND ${NVCC} -cubin -arch=${architecture} -Xptxas -v -o /dev/null ${OUTPUT}.ptx
    ERROR_FILE ${OUTPUT}.${architecture} COMMAND_ERROR_IS_FATAL ANY)
endforeach()
