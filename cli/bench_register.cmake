# The program that bench/register/peers runs.
set(FARCOPY_UCX_PREFIX "" CACHE PATH "An installed UCX to compare with")
if(EXISTS ${FARCOPY_UCX_PREFIX}/lib/libucp.so AND FARCOPY_UCX_PREFIX)
  add_executable(register_peers EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/bench/register/ucx.c
                 bench_register_views.c data.c json.c measure.c report.c)
  target_include_directories(register_peers PRIVATE . ${PROJECT_SOURCE_DIR}/src)
  target_include_directories(register_peers SYSTEM PRIVATE ${FARCOPY_UCX_PREFIX}/include)
  target_link_libraries(register_peers PRIVATE farcopy_static m ${FARCOPY_UCX_PREFIX}/lib/libucp.so
                                               ${FARCOPY_UCX_PREFIX}/lib/libucs.so)
endif()
