get_property(cuda_include GLOBAL PROPERTY farcopy_cuda_include)
get_property(cufile_include GLOBAL PROPERTY farcopy_cufile_include)
if(NOT cufile_include)
  farcopy_skip_tests(gds "farcopy was built without cufile.h" gpu)
  return()
endif()

foreach(folder gds gds_12_0)
  string(REPLACE gds farcopy_cufile_standin library ${folder})
  add_library(${library} SHARED standin.c)
  set_target_properties(${library} PROPERTIES OUTPUT_NAME cufile SOVERSION 0
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/standin/${folder})
  target_include_directories(${library} SYSTEM PRIVATE ${cuda_include} ${cufile_include})
  target_link_libraries(${library} PRIVATE farcopy_cuda_standin Threads::Threads)
endforeach()
set_target_properties(farcopy_cufile_standin_12_0 PROPERTIES VERSION 1.5.1
                      COMPILE_DEFINITIONS STANDIN_CUDA_12_0=1)
set(standin LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/standin:${PROJECT_BINARY_DIR}/standin/gds)
set(parts LIBRARIES farcopy_harness farcopy_file_testing
          DEPENDS farcopy_cufile_standin farcopy_cufile_standin_12_0)

farcopy_add_test(gds_faults_standin SOURCES test_faults.c ${parts} ENVIRONMENT ${standin})
farcopy_add_test(gds_engines SOURCES test_engines.c ${parts} LABELS gpu)
farcopy_add_test(gds_engines_standin COMMAND gds_engines ARGS batch* mt/* narrow/any* *allocations*
                 ENVIRONMENT ${standin})

farcopy_add_conformance(conformance_gds SETUPS batch mt batch_host SOURCES conformance.c LABELS gpu
                        LIBRARIES farcopy_file_testing DEPENDS farcopy_cufile_standin)
foreach(setup batch mt)
  farcopy_add_test(conformance_gds.${setup}_standin COMMAND conformance_gds ARGS ${setup}/*
                   LABELS conformance slow TIMEOUT 300 ENVIRONMENT ${standin})
endforeach()
