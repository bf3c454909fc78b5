get_property(cuda_include GLOBAL PROPERTY farcopy_cuda_include)
get_property(cufile_include GLOBAL PROPERTY farcopy_cufile_include)
if(NOT cufile_include)
  farcopy_add_test(gds COMMAND sh LABELS gpu
                   ARGS -c "echo 'skipped: farcopy was built without cufile.h' && exit 77")
  return()
endif()

add_library(farcopy_cufile_standin SHARED standin.c)
set_target_properties(farcopy_cufile_standin PROPERTIES OUTPUT_NAME cufile SOVERSION 0
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/standin/gds)
target_include_directories(farcopy_cufile_standin SYSTEM PRIVATE ${cuda_include} ${cufile_include})
target_link_libraries(farcopy_cufile_standin PRIVATE farcopy_cuda_standin Threads::Threads)
set(standin LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/standin:${PROJECT_BINARY_DIR}/standin/gds)
set(parts LIBRARIES farcopy_harness farcopy_file_testing DEPENDS farcopy_cufile_standin)

farcopy_add_test(gds_faults_standin SOURCES test_faults.c ${parts} ENVIRONMENT ${standin})
farcopy_add_test(gds_engines SOURCES test_engines.c ${parts} LABELS gpu)
farcopy_add_test(gds_engines_standin COMMAND gds_engines ARGS batch* mt/* narrow/any*
                 ENVIRONMENT ${standin})

farcopy_add_conformance(conformance_gds SETUPS batch mt batch_host SOURCES conformance.c LABELS gpu
                        LIBRARIES farcopy_file_testing DEPENDS farcopy_cufile_standin)
foreach(setup batch mt)
  farcopy_add_test(conformance_gds.${setup}_standin COMMAND conformance_gds ARGS ${setup}/*
                   LABELS conformance slow TIMEOUT 300 ENVIRONMENT ${standin})
endforeach()
