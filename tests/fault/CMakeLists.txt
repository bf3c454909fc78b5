# Alone in its folder, since an agent loads every library there.
add_library(farcopy_fault MODULE backend.c)
set_target_properties(farcopy_fault PROPERTIES PREFIX "" OUTPUT_NAME fault C_VISIBILITY_PRESET hidden
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/backends)
target_include_directories(farcopy_fault PRIVATE .. ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(farcopy_fault PRIVATE farcopy Threads::Threads)

# What a test links to use it.
add_library(farcopy_faults STATIC fault.c)
target_link_libraries(farcopy_faults PUBLIC farcopy_testing)
add_dependencies(farcopy_faults farcopy_fault)

farcopy_add_test(fault_handling SOURCES test_handling.c LIBRARIES farcopy_faults farcopy_harness)

foreach(flaw OLD_VERSION NO_SUBMIT NO_ENTRY)
  string(TOLOWER ${flaw} folder)
  add_library(farcopy_broken_${folder} MODULE broken.c)
  target_compile_definitions(farcopy_broken_${folder} PRIVATE ${flaw})
  target_link_libraries(farcopy_broken_${folder} PRIVATE farcopy)
  set_target_properties(farcopy_broken_${folder} PROPERTIES
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/broken/${folder})
  add_dependencies(fault_handling farcopy_broken_${folder})
endforeach()

farcopy_add_conformance(conformance_fault SOURCES setups.c LIBRARIES farcopy_faults
                        SETUPS noisy_mapped noisy_ring)
