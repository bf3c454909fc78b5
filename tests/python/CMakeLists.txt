# The other Python suites use the installed package. This one has the extension that was built here,
# under AddressSanitizer, for the tests that free things.
if(NOT TARGET farcopy_python OR NOT FARCOPY_SANITIZE MATCHES address OR
   NOT CMAKE_C_COMPILER_ID STREQUAL GNU)
  return()
endif()
execute_process(COMMAND ${CMAKE_C_COMPILER} -print-file-name=libasan.so OUTPUT_VARIABLE runtime
                OUTPUT_STRIP_TRAILING_WHITESPACE)
farcopy_add_test(python.address COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run-sanitized TIMEOUT 300
                 ARGS ${PROJECT_SOURCE_DIR}/build/venv/bin/python ${runtime}
                 ENVIRONMENT PYTHONPATH=${PROJECT_BINARY_DIR}/python)
