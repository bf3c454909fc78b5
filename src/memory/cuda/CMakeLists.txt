# The toolkit supplies cuda.h and compiles the kernel. Nothing of it is linked.
set(FARCOPY_CUDA AUTO CACHE STRING "Support GPU memory: AUTO, ON or OFF")
set_property(CACHE FARCOPY_CUDA PROPERTY STRINGS AUTO ON OFF)
set(FARCOPY_CUDA_ARCHITECTURES "80;90;100" CACHE STRING
    "GPUs to compile the kernel for; the driver compiles it for any other")

if(FARCOPY_CUDA)
  find_program(FARCOPY_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
               PATH_SUFFIXES bin)
endif()
if(FARCOPY_CUDA AND FARCOPY_NVCC)
  file(REAL_PATH ${FARCOPY_NVCC} nvcc)
  get_filename_component(bin ${nvcc} DIRECTORY)
  find_path(FARCOPY_CUDA_INCLUDE cuda.h
            HINTS ${bin}/../include ${bin}/../targets/${CMAKE_SYSTEM_PROCESSOR}-linux/include)
endif()
set(version 0)
if(FARCOPY_CUDA AND FARCOPY_CUDA_INCLUDE)
  file(STRINGS ${FARCOPY_CUDA_INCLUDE}/cuda.h version REGEX "^#define CUDA_VERSION ")
  string(REGEX MATCH "[0-9]+" version "${version}")
endif()

if(version LESS 12000)
  if(FARCOPY_CUDA AND NOT FARCOPY_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "FARCOPY_CUDA is ON, but nvcc and cuda.h of CUDA 12 or later were not "
                        "found. Put nvcc on the PATH, or set CUDA_HOME.")
  endif()
  farcopy_leave_out("GPU memory" "put nvcc of CUDA 12 or later on the PATH, or set CUDA_HOME")
  target_sources(farcopy_objects PRIVATE absent.c)
  return()
endif()
set_property(GLOBAL PROPERTY farcopy_cuda_include ${FARCOPY_CUDA_INCLUDE})

execute_process(COMMAND ${FARCOPY_NVCC} --list-gpu-code OUTPUT_VARIABLE known)
set(targets -gencode=arch=compute_75,code=sm_75)
set(compiled 75)
foreach(number IN LISTS FARCOPY_CUDA_ARCHITECTURES)
  if(known MATCHES "sm_${number}\n")
    list(APPEND targets -gencode=arch=compute_${number},code=sm_${number})
    string(APPEND compiled ",${number}")
  endif()
endforeach()

# A driver takes machine code only from toolkits up to its own major release, and PTX only up to its
# own version. So the PTX goes beside the machine code as plain text, under the version of CUDA 12.0.
set(image ${CMAKE_CURRENT_BINARY_DIR}/kernel.fatbin)
set(text ${CMAKE_CURRENT_BINARY_DIR}/kernel.ptx)
set(source ${CMAKE_CURRENT_SOURCE_DIR}/kernel.cu)
add_custom_command(OUTPUT ${image} DEPENDS kernel.cu launch.h VERBATIM
                   COMMAND ${FARCOPY_NVCC} -fatbin --no-compress -O3 ${targets} -o ${image} ${source})
add_custom_command(OUTPUT ${text} DEPENDS kernel.cu launch.h VERBATIM
                   COMMAND ${FARCOPY_NVCC} -ptx -O3 -arch=compute_75 -o ${text} ${source}
                   COMMAND sed -i "s/^[.]version .*/.version 8.0/" ${text}
                   # The assembler refuses whatever that version lacks.
                   COMMAND ${FARCOPY_NVCC} -cubin -arch=sm_75 -o ${text}.cubin ${text})
add_custom_target(farcopy_kernel DEPENDS ${image} ${text})
add_dependencies(farcopy_objects farcopy_kernel)

target_sources(farcopy_objects PRIVATE copy.c device.c driver.c expose.c mapping.c memory.c module.c)
target_include_directories(farcopy_objects SYSTEM PRIVATE ${FARCOPY_CUDA_INCLUDE})
set_source_files_properties(module.c TARGET_DIRECTORY farcopy_objects PROPERTIES
    OBJECT_DEPENDS "${image};${text}" COMPILE_DEFINITIONS
    "FAR_KERNEL_IMAGE=\"${image}\";FAR_KERNEL_TEXT=\"${text}\";FAR_KERNEL_TARGETS=${compiled}")
