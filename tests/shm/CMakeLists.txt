farcopy_add_conformance(conformance_shm SOURCES setups.c
                        SETUPS mapped cma ring agents self containers seccomp)
# These two run the same code as the others, in other surroundings.
set_property(TEST conformance_shm.containers conformance_shm.seccomp APPEND
             PROPERTY LABELS unsanitized)
farcopy_add_test(shm_choice SOURCES test_choice.c LIBRARIES farcopy_harness)
farcopy_add_test(shm_sockets SOURCES test_sockets.c INTERNAL LIBRARIES farcopy_harness)
farcopy_add_test(shm_ending SOURCES test_ending.c LIBRARIES farcopy_gpu_media farcopy_harness
                 ENVIRONMENT LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/standin)
farcopy_add_test(shm_tuner SOURCES test_tuner.c INTERNAL LIBRARIES farcopy_harness)
