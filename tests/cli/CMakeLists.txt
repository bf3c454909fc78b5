# The C blocks of the guide are one program. Its checks are asserts.
set(guide ${PROJECT_SOURCE_DIR}/docs/c-guide.md)
add_custom_command(OUTPUT c_guide.c DEPENDS ${guide} VERBATIM
                   COMMAND sed -n -e [[/^```c$/,/^```$/{]] -e [[/^```/!w c_guide.c]] -e } ${guide})
add_executable(c_guide c_guide.c)
target_compile_options(c_guide PRIVATE -UNDEBUG)
target_link_libraries(c_guide PRIVATE farcopy)
set_target_properties(c_guide PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
farcopy_add_test(c_guide COMMAND c_guide)

add_library(lossy_backend MODULE lossy_backend.c)
target_link_libraries(lossy_backend PRIVATE farcopy)
set_target_properties(lossy_backend PROPERTIES LIBRARY_OUTPUT_DIRECTORY
                                               ${PROJECT_BINARY_DIR}/tests/lossy)

# The sanitizer builds run no pytest, so they meet the command here.
farcopy_add_test(bench_transfer COMMAND farcopy_cli
                 ARGS bench transfer --only host,latency,idle --block-size 256,64k --in-flight 2
                      --request make,create --pool-size 1M --rounds 1 --round-time 1us)
# Its checks of written bytes are ordered through the other process, which ThreadSanitizer cannot see.
if(FARCOPY_SANITIZE MATCHES thread)
  set_property(TEST bench_transfer APPEND PROPERTY LABELS unsanitized)
endif()
farcopy_add_test(bench_window COMMAND farcopy_cli ARGS bench window --rounds 1 --round-time 1us)
