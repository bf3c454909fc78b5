# A test of any area gets RDMA cards by linking farcopy_card ("card/card.h") and farcopy_harness.
get_property(built GLOBAL PROPERTY farcopy_has_rdma)
if(NOT built)
  farcopy_skip_tests(card "farcopy was built without infiniband/verbs.h")
  return()
endif()
set(folder ${PROJECT_BINARY_DIR}/card)

add_library(farcopy_card_library SHARED protocol.c library/devices.c library/memory.c
                                        library/completions.c library/pairs.c library/names.c)
set_target_properties(
  farcopy_card_library PROPERTIES OUTPUT_NAME ibverbs SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${folder}
                                  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/library/exports)
target_link_options(farcopy_card_library PRIVATE
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/library/exports)
target_link_libraries(farcopy_card_library PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

add_executable(farcopy_card_fabric protocol.c fabric/main.c fabric/cards.c fabric/sysfs.c
                                   fabric/objects.c fabric/memory.c fabric/pairs.c
                                   fabric/transport.c)
set_target_properties(farcopy_card_fabric PROPERTIES OUTPUT_NAME with-cards
                                                     RUNTIME_OUTPUT_DIRECTORY ${folder})
# The fabric has one thread, and ThreadSanitizer would only slow its copies.
target_compile_options(farcopy_card_fabric PRIVATE -fno-sanitize=thread)
target_link_options(farcopy_card_fabric PRIVATE -fno-sanitize=thread)

add_library(farcopy_card STATIC card.c protocol.c)
target_link_libraries(farcopy_card PUBLIC farcopy_testing)
add_dependencies(farcopy_card farcopy_card_library farcopy_card_fabric)

foreach(target farcopy_card_library farcopy_card_fabric farcopy_card)
  target_include_directories(${target} PRIVATE ..)
  target_include_directories(${target} SYSTEM PUBLIC ${FARCOPY_VERBS_INCLUDE_DIR})
  target_compile_definitions(${target} PRIVATE CARD_FOLDER="${folder}")
endforeach()

foreach(name verbs fabric)
  farcopy_add_test(card_${name} SOURCES test_${name}.c rig.c
                   LIBRARIES farcopy_card farcopy_card_library farcopy_harness farcopy_gpu_testing
                   ENVIRONMENT LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/standin)
endforeach()
