# A test of any area gets GPU memory by linking farcopy_gpu_testing ("gpu/device.h"). It runs on the
# stand-in driver with LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/standin in its environment.
add_library(farcopy_gpu_media STATIC media.c)
target_link_libraries(farcopy_gpu_media PUBLIC farcopy_gpu_testing farcopy_testing)

get_property(cuda_include GLOBAL PROPERTY farcopy_cuda_include)
if(NOT cuda_include)
  add_library(farcopy_gpu_testing STATIC no_device.c)
  target_link_libraries(farcopy_gpu_testing PRIVATE farcopy_testing)
  farcopy_skip_tests(gpu "farcopy was built without the CUDA toolkit" gpu)
  return()
endif()

add_library(farcopy_cuda_standin SHARED standin/devices.c standin/memory.c standin/streams.c)
set_target_properties(farcopy_cuda_standin PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/standin)
target_include_directories(farcopy_cuda_standin PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(farcopy_cuda_standin PRIVATE Threads::Threads)

add_library(farcopy_gpu_testing STATIC device.c)
target_link_libraries(farcopy_gpu_testing PRIVATE farcopy_testing)
add_dependencies(farcopy_gpu_testing farcopy_cuda_standin)
foreach(target farcopy_cuda_standin farcopy_gpu_testing)
  target_include_directories(${target} SYSTEM PRIVATE ${cuda_include})
endforeach()

# Each program runs twice: on a real GPU, where there is one, and on the stand-in.
function(add_gpu_test name)
  farcopy_add_test(gpu_${name} SOURCES test_${name}.c LIBRARIES farcopy_gpu_testing LABELS gpu ${ARGN})
  farcopy_add_test(gpu_${name}_standin COMMAND gpu_${name} TIMEOUT 300
                   ENVIRONMENT LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/standin)
endfunction()

add_gpu_test(copy INTERNAL)
add_gpu_test(streams LIBRARIES farcopy_harness)
add_gpu_test(path SERIAL TIMEOUT 300 LIBRARIES farcopy_gpu_media farcopy_harness)
add_gpu_test(engines SERIAL TIMEOUT 300 LIBRARIES farcopy_gpu_media farcopy_harness)
add_gpu_test(fabric SERIAL TIMEOUT 300 LIBRARIES farcopy_gpu_media farcopy_harness)
add_gpu_test(ways SERIAL TIMEOUT 300 LIBRARIES farcopy_gpu_media farcopy_harness)
add_gpu_test(waits SERIAL TIMEOUT 300 LIBRARIES farcopy_gpu_media farcopy_harness)

farcopy_add_test(bench_serving_standin COMMAND farcopy_cli
                 ARGS bench serving --region-size 64k --block-size 256,32k --rounds 1 --round-time 1us
                 ENVIRONMENT LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/standin)

set(setups gpu chain pinned mapped unshareable agents self)
farcopy_add_conformance(conformance_cuda SOURCES setups.c SETUPS ${setups} LABELS gpu
                        LIBRARIES farcopy_gpu_media)
foreach(setup IN LISTS setups)
  if(NOT setup STREQUAL gpu)
    set(slow slow)
  endif()
  farcopy_add_test(conformance_cuda.${setup}_standin COMMAND conformance_cuda ARGS "${setup}/*"
                   LABELS conformance ${slow} TIMEOUT 300
                   ENVIRONMENT LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/standin)
endforeach()
