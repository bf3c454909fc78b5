# The program that bench/window/peers runs.
set(FARCOPY_MPI_PREFIX "" CACHE PATH "An installed Open MPI to compare with")
if(FARCOPY_MPI_PREFIX AND EXISTS ${FARCOPY_MPI_PREFIX}/lib/libmpi.so)
  add_executable(window_peers EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/bench/window/mpi.c
                 window/duel.c window/own.c data.c json.c measure.c report.c)
  target_include_directories(window_peers PRIVATE . ${PROJECT_SOURCE_DIR}/src)
  target_include_directories(window_peers SYSTEM PRIVATE ${FARCOPY_MPI_PREFIX}/include)
  target_link_libraries(window_peers PRIVATE farcopy m ${FARCOPY_MPI_PREFIX}/lib/libmpi.so)
endif()
