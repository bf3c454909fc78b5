get_property(built GLOBAL PROPERTY farcopy_has_rdma)
if(NOT built)
  farcopy_add_test(rdma COMMAND sh
                   ARGS -c "echo 'skipped: farcopy was built without infiniband/verbs.h' && exit 77")
  return()
endif()

farcopy_add_test(test_rdma_parts SOURCES test_parts.c INTERNAL LIBRARIES farcopy_harness)

set(gpu LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/standin)
farcopy_add_conformance(conformance_rdma SOURCES setups.c LIBRARIES farcopy_gpu_media farcopy_card
                        SETUPS mlx5 mlx5_ib bnxt_re ionic staged ENVIRONMENT ${gpu})

add_library(farcopy_rdma_hosts STATIC hosts.c)
target_link_libraries(farcopy_rdma_hosts PUBLIC farcopy_harness farcopy_gpu_media farcopy_card)
foreach(topic memory)
  farcopy_add_test(test_rdma_${topic} SOURCES test_${topic}.c LIBRARIES farcopy_rdma_hosts
                   ENVIRONMENT ${gpu})
endforeach()

if(NOT FARCOPY_SANITIZE)
  farcopy_add_test(rdma_plugin COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/as-plugin
                   ARGS ${CMAKE_COMMAND} ${CMAKE_C_COMPILER} TIMEOUT 300)
endif()

# This program and the suite's other setups need devices, so they run in one emulated guest.
farcopy_add_program(test_rdma_softroce TRUE "test_softroce.c;../window/ranks.c" farcopy_harness "")
farcopy_add_test(rdma_softroce COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/on-softroce
                 LABELS slow TIMEOUT 900)
# It is the longest and keeps a core busy, so it starts first and counts as two jobs.
set_tests_properties(rdma_softroce PROPERTIES COST 1000 PROCESSORS 2)
