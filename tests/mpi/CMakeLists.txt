# The library and the C programs, for each of Debian's two MPIs, in build/tests/mpi/MPI/.
# test_mpi.py runs them. The MPIs are not built for the sanitizers.
if(FARCOPY_SANITIZE OR CMAKE_CROSSCOMPILING)
  return()
endif()
file(GLOB cases CONFIGURE_DEPENDS cases/*.c)
foreach(mpi openmpi mpich)
  farcopy_import_mpi(debian_${mpi} mpicc.${mpi})
  if(NOT TARGET debian_${mpi})
    continue()
  endif()
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/${mpi})
  farcopy_add_mpi_library(farcopy_${mpi} debian_${mpi} ${folder})
  add_executable(cases_${mpi} ${cases})
  add_executable(differential_${mpi} differential.c)
  foreach(program cases differential)
    target_link_libraries(${program}_${mpi} PRIVATE debian_${mpi} Threads::Threads)
    set_target_properties(${program}_${mpi} PROPERTIES OUTPUT_NAME ${program}
                                                       RUNTIME_OUTPUT_DIRECTORY ${folder})
  endforeach()
endforeach()

# clang-tidy reads a file once for each command that compiles it, and MPICH's cover the most code.
if(TARGET debian_openmpi)
  set_target_properties(farcopy_openmpi cases_openmpi differential_openmpi
                        PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endif()
