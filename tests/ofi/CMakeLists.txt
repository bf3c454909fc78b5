get_property(built GLOBAL PROPERTY farcopy_has_ofi)
if(NOT built)
  farcopy_skip_tests(ofi "farcopy was built without rdma/fabric.h")
  return()
endif()

add_library(farcopy_fabric SHARED standin/card.c standin/info.c standin/memory.c standin/objects.c)
set_target_properties(
  farcopy_fabric PROPERTIES OUTPUT_NAME fabric SOVERSION 1 C_VISIBILITY_PRESET default
                            LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/fabric)
target_link_options(farcopy_fabric PRIVATE
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/standin/exports)
target_include_directories(farcopy_fabric PRIVATE ..)
target_include_directories(farcopy_fabric SYSTEM PRIVATE ${FARCOPY_OFI_INCLUDE_DIR})
target_link_libraries(farcopy_fabric PRIVATE Threads::Threads)

set(standins LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/fabric:${PROJECT_BINARY_DIR}/standin)
if(FARCOPY_SANITIZE MATCHES thread)
  set(quick unsanitized)
endif()

farcopy_add_test(test_ofi SOURCES test_ofi.c hosts.c LIBRARIES farcopy_harness DEPENDS farcopy_fabric
                 LABELS ${quick} ENVIRONMENT ${standins})
farcopy_add_program(conformance_ofi FALSE "setups.c;hosts.c"
                    "farcopy_conformance;farcopy_harness;farcopy_gpu_media" farcopy_fabric)

function(add_cases name setup label)
  list(TRANSFORM ARGN REPLACE "^(-?)(.+)" "\\1${setup}/\\2")
  if(setup STREQUAL tcp)
    set(standins "")
  endif()
  farcopy_add_test(conformance_ofi.${name} COMMAND conformance_ofi ARGS ${ARGN} TIMEOUT 600
                   LABELS conformance ${label} ENVIRONMENT ${standins})
endfunction()

# The whole suite runs on the system's libfabric and on `efa`. The other setups take the cases in
# which they differ: those that stop a transfer or shut a peer out.
set(stops scattered_* cancel_at_* *_never_lands_* *_deregisters_in_* *_revokes_in_* *ing_holds_*)
list(TRANSFORM stops PREPEND - OUTPUT_VARIABLE but_stops)
add_cases(tcp tcp slow *)
add_cases(efa efa "${quick}" ${stops})
add_cases(efa_rest efa slow * ${but_stops})
add_cases(efa_emulated efa_emulated slow ${stops})
add_cases(cxi cxi slow ${stops})
add_cases(efa_gpu efa_gpu slow scattered_* *_revokes_in_*)
add_cases(efa_staged efa_staged slow scattered_* *_revokes_in_*)
