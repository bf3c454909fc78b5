# The `farcopy` command. It holds the whole library, and exports the far_ symbols that a backend
# loaded from a folder calls.
file(GLOB sources CONFIGURE_DEPENDS *.c */*.c)
add_executable(farcopy_cli ${sources} $<TARGET_OBJECTS:farcopy_objects>)
set_target_properties(farcopy_cli PROPERTIES OUTPUT_NAME farcopy ENABLE_EXPORTS ON
                                             C_VISIBILITY_PRESET hidden)
target_include_directories(farcopy_cli PRIVATE . ${PROJECT_SOURCE_DIR}/include
                                               ${PROJECT_SOURCE_DIR}/src ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(farcopy_cli PRIVATE farcopy_needs m)
set_source_files_properties(data.c PROPERTIES COMPILE_OPTIONS -O3)

# Each bench_NAME.c is a scenario: see bench.h.
set(scenarios "")
foreach(source IN LISTS sources)
  if(source MATCHES "/bench_([a-z]+)\\.c$")
    string(APPEND scenarios "SCENARIO(${CMAKE_MATCH_1})\n")
    include(${CMAKE_CURRENT_SOURCE_DIR}/bench_${CMAKE_MATCH_1}.cmake OPTIONAL)
  endif()
endforeach()
file(CONFIGURE OUTPUT scenarios.inc CONTENT "${scenarios}")
