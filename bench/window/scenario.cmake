# The program that bench/window/peers runs.
set(FARCOPY_MPI_PREFIX "" CACHE PATH "An installed Open MPI to compare with")
if(FARCOPY_MPI_PREFIX AND EXISTS ${FARCOPY_MPI_PREFIX}/lib/libmpi.so)
  add_executable(window_peers EXCLUDE_FROM_ALL window/peer_mpi.c window/compare.c
                 window/farcopy_library.c ${peer_harness})
  target_include_directories(window_peers PRIVATE ${peer_includes})
  target_include_directories(window_peers SYSTEM PRIVATE ${FARCOPY_MPI_PREFIX}/include)
  target_link_libraries(window_peers PRIVATE farcopy m ${FARCOPY_MPI_PREFIX}/lib/libmpi.so)
endif()
