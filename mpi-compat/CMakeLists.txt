# libfarcopy-mpi.so, which `make mpi` builds. MPIs differ in their binary interfaces, so the library
# serves only the one whose compiler wrapper it was built with.

# Makes the interface library `name`, with the flags that the wrapper adds. It makes nothing if the
# wrapper does not run.
function(farcopy_import_mpi name wrapper)
  execute_process(COMMAND ${wrapper} -show OUTPUT_VARIABLE shown RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    return()
  endif()
  separate_arguments(flags UNIX_COMMAND "${shown}")
  add_library(${name} INTERFACE)
  foreach(flag IN LISTS flags)
    if(flag MATCHES "^-I(.+)")
      target_include_directories(${name} SYSTEM INTERFACE ${CMAKE_MATCH_1})
    elseif(flag MATCHES "^-(L|l|Wl,|pthread)")
      target_link_libraries(${name} INTERFACE ${flag})
    endif()
  endforeach()
endfunction()

# Makes the target `name`, which builds the library into `folder` for an imported MPI.
function(farcopy_add_mpi_library name mpi folder)
  file(GLOB sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/*.c)
  add_library(${name} SHARED ${sources})
  set_target_properties(${name} PROPERTIES OUTPUT_NAME farcopy-mpi LIBRARY_OUTPUT_DIRECTORY ${folder}
                                           C_VISIBILITY_PRESET hidden INSTALL_RPATH $ORIGIN)
  target_link_libraries(${name} PRIVATE farcopy ${mpi} ${CMAKE_DL_LIBS})
  target_compile_options(${name} PRIVATE -fno-plt)
  target_link_options(${name} PRIVATE LINKER:--no-undefined)
endfunction()

set(FARCOPY_MPICC mpicc CACHE STRING "The compiler wrapper of the MPI that libfarcopy-mpi is for")
if(NOT CMAKE_CROSSCOMPILING)
  farcopy_import_mpi(farcopy_chosen_mpi ${FARCOPY_MPICC})
endif()
if(TARGET farcopy_chosen_mpi)
  farcopy_add_mpi_library(farcopy_mpi farcopy_chosen_mpi ${PROJECT_BINARY_DIR})
  set_target_properties(farcopy_mpi PROPERTIES EXCLUDE_FROM_ALL ON)
  install(TARGETS farcopy_mpi OPTIONAL)
else()
  add_custom_target(
    farcopy_mpi
    COMMAND ${CMAKE_COMMAND} -E echo "'${FARCOPY_MPICC} -show' fails: name an MPI's mpicc in MPICC"
    COMMAND ${CMAKE_COMMAND} -E false
    VERBATIM)
endif()
