get_property(built GLOBAL PROPERTY farcopy_has_rdma)
if(NOT built)
  farcopy_add_test(rdma COMMAND sh
                   ARGS -c "echo 'skipped: farcopy was built without infiniband/verbs.h' && exit 77")
  return()
endif()

farcopy_add_test(test_rdma_parts SOURCES test_parts.c INTERNAL LIBRARIES farcopy_harness)

# These three need devices, so they run in one emulated guest.
farcopy_add_conformance(conformance_rdma SOURCES setups.c LIBRARIES farcopy_gpu_media)
farcopy_add_program(test_rdma TRUE "test_rdma.c;../window/ranks.c" farcopy_harness "")
farcopy_add_program(test_rdma_control TRUE test_control.c "farcopy_tcp_testing;farcopy_harness" "")
farcopy_add_test(rdma_softroce COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/on-softroce
                 LABELS slow TIMEOUT 900)
# It is the longest and keeps a core busy, so it starts first and counts as two jobs.
set_tests_properties(rdma_softroce PROPERTIES COST 1000 PROCESSORS 2)
