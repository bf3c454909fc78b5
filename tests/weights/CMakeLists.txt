farcopy_add_test(test_weights SOURCES test_weights.c INTERNAL LIBRARIES farcopy_harness farcopy_allocator)
farcopy_add_test(bench_weights COMMAND farcopy_cli
                 ARGS bench weights --size 2M --width 512 --ranks 4 --rounds 1 --round-time 1us)
if(TARGET farcopy_cuda_standin)
  farcopy_add_test(bench_weights.standin COMMAND farcopy_cli LABELS unsanitized
                   ARGS bench weights --memory gpu --size 16M --width 2048 --rounds 1 --round-time 1us
                   ENVIRONMENT LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/standin)
else()
  farcopy_skip_tests(bench_weights.standin "farcopy was built without the CUDA toolkit")
endif()
