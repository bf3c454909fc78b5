get_property(has_s3 GLOBAL PROPERTY farcopy_has_s3)
find_package(CURL QUIET)
if(NOT has_s3 OR NOT CURL_FOUND)
  farcopy_skip_tests(s3 "farcopy was built without libcurl")
  return()
endif()

set(with_store COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/with-store)
farcopy_add_conformance(conformance_s3 SOURCES setups.c LIBRARIES farcopy_gpu_media CURL::libcurl)

function(add_store_test name)
  farcopy_add_test(conformance_s3.${name} ${with_store} ARGS $<TARGET_FILE:conformance_s3> ${ARGN}
                   LABELS conformance slow TIMEOUT 600
                   ENVIRONMENT LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/standin)
endfunction()

# Without the proxy, the server itself meets the requests that are cut short.
add_store_test(faulty faulty/*)
add_store_test(direct direct/*_moments/write direct/*_mid_transfer/write)
add_store_test(staged_standin staged/scattered_* staged/one_long_* staged/cancel_at_*
               staged/the_initiator_* staged/destroying_*)

farcopy_add_test(s3_store COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run LABELS slow TIMEOUT 1200)
farcopy_add_test(s3_engines COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run ARGS --engines LABELS slow engines
                 TIMEOUT 1200)
