# The program that bench/window/peers runs.
set(FARCOPY_MPI_PREFIX "" CACHE PATH "An installed Open MPI to compare with")
if(FARCOPY_MPI_PREFIX AND EXISTS ${FARCOPY_MPI_PREFIX}/lib/libmpi.so)
  add_executable(window_peers EXCLUDE_FROM_ALL window/peer_mpi.c window/compare.c
                 window/farcopy_library.c ${peer_harness})
  target_include_directories(window_peers PRIVATE ${peer_includes})
  target_include_directories(window_peers SYSTEM PRIVATE ${FARCOPY_MPI_PREFIX}/include)
  target_link_libraries(window_peers PRIVATE farcopy m ${FARCOPY_MPI_PREFIX}/lib/libmpi.so)
endif()

# The MPI program that it runs with and without libfarcopy-mpi, and that library for the same MPI.
if(FARCOPY_MPI_PREFIX AND COMMAND farcopy_import_mpi)
  farcopy_import_mpi(peer_mpi ${FARCOPY_MPI_PREFIX}/bin/mpicc)
endif()
if(TARGET peer_mpi)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/mpi)
  farcopy_add_mpi_library(farcopy_peer_mpi peer_mpi ${folder})
  add_executable(window_rma window/peer_rma.c)
  target_link_libraries(window_rma PRIVATE peer_mpi)
  add_dependencies(window_rma farcopy_peer_mpi)
  set_target_properties(window_rma farcopy_peer_mpi PROPERTIES EXCLUDE_FROM_ALL ON
                                                               RUNTIME_OUTPUT_DIRECTORY ${folder})
endif()
