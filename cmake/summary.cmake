# The target `summary` builds what is installed, and then says what the build has left out.

function(farcopy_leave_out part remedy)
  set_property(GLOBAL APPEND_STRING PROPERTY farcopy_left_out "  ${part}: ${remedy}\n")
endfunction()

function(farcopy_add_summary)
  get_property(left_out GLOBAL PROPERTY farcopy_left_out)
  set(text "farcopy is built with every path. `farcopy info` says which of them work on this host.\n")
  if(left_out)
    set(text "farcopy is built without these. To get one, do as it says and build again.\n${left_out}")
  endif()
  file(WRITE ${PROJECT_BINARY_DIR}/summary.txt "${text}")
  add_custom_target(summary ALL COMMAND ${CMAKE_COMMAND} -E cat ${PROJECT_BINARY_DIR}/summary.txt)
  add_dependencies(summary farcopy farcopy_cli)
  if(NOT SKBUILD)
    add_dependencies(summary farcopy_static)
  endif()
endfunction()
