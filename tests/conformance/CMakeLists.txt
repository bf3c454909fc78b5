add_library(farcopy_conformance OBJECT conformance.c data.c door.c ending.c guest.c keys.c
                                       notifications.c waiting.c)
target_link_libraries(farcopy_conformance PUBLIC farcopy_testing farcopy_gpu_testing)

# farcopy_add_conformance(NAME SETUPS setup... SOURCES file... [arguments of farcopy_add_test])
#
# Builds the suite around the setups that SOURCES describe, and adds the test NAME.SETUP for each.
function(farcopy_add_conformance name)
  cmake_parse_arguments(PARSE_ARGV 1 suite "INTERNAL;SERIAL" "TIMEOUT"
                        "SETUPS;SOURCES;LIBRARIES;DEPENDS;LABELS;ENVIRONMENT")
  farcopy_add_program(${name} ${suite_INTERNAL} "${suite_SOURCES}"
                      "farcopy_conformance;farcopy_harness;${suite_LIBRARIES}" "${suite_DEPENDS}")
  if(NOT suite_TIMEOUT)
    set(suite_TIMEOUT 300)
  endif()
  if(suite_SERIAL)
    set(serial SERIAL)
  endif()
  foreach(setup IN LISTS suite_SETUPS)
    farcopy_add_test(${name}.${setup} ${serial} COMMAND ${name} ARGS "${setup}/*"
                     TIMEOUT ${suite_TIMEOUT} LABELS conformance ${suite_LABELS}
                     ENVIRONMENT ${suite_ENVIRONMENT})
  endforeach()
endfunction()
