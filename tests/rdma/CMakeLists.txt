get_property(built GLOBAL PROPERTY farcopy_has_rdma)
if(NOT built)
  farcopy_skip_tests(rdma "farcopy was built without infiniband/verbs.h")
  return()
endif()

farcopy_add_test(test_rdma_parts SOURCES test_parts.c INTERNAL LIBRARIES farcopy_harness)

set(gpu LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/standin)
farcopy_add_conformance(conformance_rdma SOURCES setups.c LIBRARIES farcopy_gpu_media farcopy_card
                        SETUPS mlx5 mlx5_ib bnxt_re ionic staged ENVIRONMENT ${gpu})
# One setup with host memory and one with GPU memory run under the sanitizers too.
foreach(setup bnxt_re ionic staged)
  set_property(TEST conformance_rdma.${setup} APPEND PROPERTY LABELS slow)
endforeach()

add_library(farcopy_rdma_hosts STATIC hosts.c ../window/ranks.c)
target_link_libraries(farcopy_rdma_hosts PUBLIC farcopy_harness farcopy_gpu_media farcopy_card)
foreach(topic gpu limits memory messages rails)
  farcopy_add_test(test_rdma_${topic} SOURCES test_${topic}.c INTERNAL LIBRARIES farcopy_rdma_hosts
                   ENVIRONMENT ${gpu})
endforeach()

# These two are benchmarks.
farcopy_add_program(rdma_delay TRUE delay.c farcopy_rdma_hosts "")
farcopy_add_program(rdma_cost FALSE cost.c farcopy_gpu_testing
                    "farcopy_card_fabric;farcopy_card_library")

if(NOT FARCOPY_SANITIZE)
  farcopy_add_test(rdma_cost_runs COMMAND ${PROJECT_BINARY_DIR}/card/with-cards
                   ARGS profile=null $<TARGET_FILE:rdma_cost> 1 ENVIRONMENT ${gpu})
  farcopy_add_test(rdma_plugin COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/as-plugin
                   ARGS ${CMAKE_COMMAND} ${CMAKE_C_COMPILER} LABELS slow TIMEOUT 300)
endif()

# This program and the suite's other setups need devices, so they run in one emulated guest.
farcopy_add_program(test_rdma_softroce TRUE "test_softroce.c;../window/ranks.c" farcopy_harness "")
farcopy_add_test(rdma_softroce COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/on-softroce
                 LABELS slow TIMEOUT 900)
# It is the longest and keeps a core busy, so it starts first and counts as two jobs.
set_tests_properties(rdma_softroce PROPERTIES COST 1000 PROCESSORS 2)
