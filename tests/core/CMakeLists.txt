add_library(farcopy_core_fixture OBJECT fixture.c)
target_link_libraries(farcopy_core_fixture PUBLIC farcopy_testing)
set(shared LIBRARIES farcopy_core_fixture farcopy_harness)

foreach(topic options lists transfers queues outbox guest log views)
  farcopy_add_test(core_${topic} SOURCES test_${topic}.c ${shared})
endforeach()
set_tests_properties(core_outbox PROPERTIES TIMEOUT 300) # ThreadSanitizer is slow on 64 MiB
farcopy_add_test(core_regions SOURCES test_regions.c ${shared} ARGS -the_limit_*)
farcopy_add_test(core_regions.limit COMMAND core_regions ARGS the_limit_* LABELS slow)
farcopy_add_test(core_metadata SOURCES test_metadata.c INTERNAL ${shared})
farcopy_add_test(core_churn SOURCES test_churn.c INTERNAL ${shared})
farcopy_add_test(core_posting SOURCES test_posting.c INTERNAL LIBRARIES farcopy_harness)
farcopy_add_test(core_pumping SOURCES test_pumping.c INTERNAL LIBRARIES farcopy_harness)
farcopy_add_test(core_timer_heap SOURCES test_timer_heap.c INTERNAL LIBRARIES farcopy_harness)
farcopy_add_test(core_pool SOURCES test_pool.c INTERNAL LIBRARIES farcopy_harness)
farcopy_add_test(core_copy SOURCES test_copy.c INTERNAL LIBRARIES farcopy_harness)
farcopy_add_test(core_scarcity SOURCES test_scarcity.c INTERNAL ${shared} farcopy_allocator
                 ARGS -*/tcp)
farcopy_add_test(core_scarcity.tcp COMMAND core_scarcity ARGS */tcp)
farcopy_add_test(core_exports COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/exports LABELS unsanitized
                 ARGS $<TARGET_FILE:farcopy> $<TARGET_FILE:farcopy_static>
                      ${PROJECT_SOURCE_DIR}/include/farcopy)
