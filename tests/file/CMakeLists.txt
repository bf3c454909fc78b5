add_library(farcopy_file_testing STATIC calls.c cases.c media.c)
target_link_libraries(farcopy_file_testing PUBLIC farcopy_gpu_media farcopy_testing)
set(libraries farcopy_harness farcopy_file_testing)
set(standin LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/standin)

farcopy_add_test(file_regions SOURCES test_regions.c LIBRARIES ${libraries})
farcopy_add_test(file_descriptors SOURCES test_descriptors.c LIBRARIES ${libraries})
farcopy_add_test(file_durability SOURCES test_durability.c network_fs.c LIBRARIES ${libraries})
farcopy_add_test(file_engines SOURCES test_engines.c INTERNAL LIBRARIES ${libraries}
                 ENVIRONMENT ${standin})
farcopy_add_test(file_staged COMMAND file_engines ARGS staged* LABELS gpu)

farcopy_add_conformance(conformance_file SETUPS uring threads SOURCES conformance.c
                        LIBRARIES farcopy_file_testing)
farcopy_add_test(conformance_file.cached COMMAND conformance_file ARGS uring_cached/*
                 LABELS conformance slow TIMEOUT 300)
farcopy_add_test(conformance_file.staged_standin COMMAND conformance_file ARGS staged/*
                 LABELS conformance slow TIMEOUT 300 ENVIRONMENT ${standin})
farcopy_add_test(conformance_file.staged COMMAND conformance_file ARGS staged/*
                 LABELS conformance gpu TIMEOUT 300)

# The sanitizer builds run no pytest, so they meet the benchmark here.
farcopy_add_test(bench_file COMMAND farcopy_cli
                 ARGS bench file --cached --size 2M --block-size 4k --request make,create,repost
                      --rounds 1 --round-time 1us)
