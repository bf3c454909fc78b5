# Adds `farcopy bench` to the command. Each folder with a scenario.c is a scenario: see
# harness/bench.h.
file(GLOB sources CONFIGURE_DEPENDS harness/*.c)
target_sources(farcopy_cli PRIVATE ${sources})
target_include_directories(farcopy_cli PRIVATE . ${CMAKE_CURRENT_BINARY_DIR})
set_source_files_properties(harness/data.c DIRECTORY . ../cli PROPERTIES COMPILE_OPTIONS -O3)

# A peer's program is built apart from the command, with these parts of the harness.
set(peer_harness harness/data.c harness/host.c harness/measure.c harness/report.c harness/table.c ../cli/json.c)
set(peer_includes . ../cli ../src)

set(scenarios "")
file(GLOB entries CONFIGURE_DEPENDS */scenario.c)
foreach(entry IN LISTS entries)
  cmake_path(GET entry PARENT_PATH folder)
  cmake_path(GET folder FILENAME name)
  string(APPEND scenarios "SCENARIO(${name})\n")
  file(GLOB sources CONFIGURE_DEPENDS ${name}/*.c)
  list(FILTER sources EXCLUDE REGEX "/peer_[^/]*$")
  target_sources(farcopy_cli PRIVATE ${sources})
  include(${folder}/scenario.cmake OPTIONAL)
endforeach()
file(CONFIGURE OUTPUT scenarios.inc CONTENT "${scenarios}")
