# The `farcopy` command, to which bench/ adds the benchmarks. It holds the whole library, and exports
# the far_ symbols that a backend loaded from a folder calls.
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(farcopy_cli ${sources} $<TARGET_OBJECTS:farcopy_objects>)
set_target_properties(farcopy_cli PROPERTIES OUTPUT_NAME farcopy ENABLE_EXPORTS ON
                                             C_VISIBILITY_PRESET hidden)
target_include_directories(farcopy_cli PRIVATE . ${PROJECT_SOURCE_DIR}/include
                                               ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(farcopy_cli PRIVATE farcopy_needs m)
