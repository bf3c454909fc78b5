farcopy_add_test(test_cache SOURCES test_cache.c fake.c INTERNAL LIBRARIES farcopy_harness)
farcopy_add_test(test_cache_model SOURCES test_model.c fake.c INTERNAL LIBRARIES farcopy_harness)
farcopy_add_test(test_unregistered SOURCES test_unregistered.c LIBRARIES farcopy_harness)
farcopy_add_test(bench_register COMMAND farcopy_cli
                 ARGS bench register --views 1000 --passes 3 --rounds 1 --round-time 1ms)

get_property(cuda_include GLOBAL PROPERTY farcopy_cuda_include)
if(NOT cuda_include)
  farcopy_skip_tests(gpu_cache "farcopy was built without the CUDA toolkit" gpu)
  return()
endif()
set(standin ${PROJECT_BINARY_DIR}/standin)
farcopy_add_test(gpu_cache SOURCES test_gpu.c fake.c INTERNAL LABELS gpu
                 LIBRARIES farcopy_gpu_media farcopy_harness)
farcopy_add_test(gpu_cache_standin COMMAND gpu_cache ENVIRONMENT LD_LIBRARY_PATH=${standin})

# In a folder of its own, so that the other tests on the stand-in driver copy without it.
add_library(farcopy_gdrcopy_standin SHARED gdrcopy_standin.c)
set_target_properties(farcopy_gdrcopy_standin PROPERTIES OUTPUT_NAME gdrapi SOVERSION 2
                      LIBRARY_OUTPUT_DIRECTORY ${standin}/gdrcopy)
target_include_directories(farcopy_gdrcopy_standin PRIVATE ..)
target_include_directories(farcopy_gdrcopy_standin SYSTEM PRIVATE ${cuda_include})
target_link_libraries(farcopy_gdrcopy_standin PRIVATE farcopy_cuda_standin)
farcopy_add_test(test_gdrcopy SOURCES test_gdrcopy.c DEPENDS farcopy_gdrcopy_standin
                 LIBRARIES farcopy_gpu_media farcopy_harness
                 ENVIRONMENT LD_LIBRARY_PATH=${standin}:${standin}/gdrcopy)
