# The program that bench/register/peers runs.
set(FARCOPY_UCX_PREFIX "" CACHE PATH "An installed UCX to compare with")
if(EXISTS ${FARCOPY_UCX_PREFIX}/lib/libucp.so AND FARCOPY_UCX_PREFIX)
  add_executable(register_peers EXCLUDE_FROM_ALL register/peer_ucx.c register/views.c
                 ${peer_harness})
  target_include_directories(register_peers PRIVATE ${peer_includes})
  target_include_directories(register_peers SYSTEM PRIVATE ${FARCOPY_UCX_PREFIX}/include)
  target_link_libraries(register_peers PRIVATE farcopy_static m ${FARCOPY_UCX_PREFIX}/lib/libucp.so
                                               ${FARCOPY_UCX_PREFIX}/lib/libucs.so)
endif()
