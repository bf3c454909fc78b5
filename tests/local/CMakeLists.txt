farcopy_add_conformance(conformance_local SOURCES setups.c
                        SETUPS mapped cma ring agents self containers seccomp)
farcopy_add_test(local_choice SOURCES test_choice.c LIBRARIES farcopy_harness)
farcopy_add_test(local_sockets SOURCES test_sockets.c INTERNAL LIBRARIES farcopy_harness)
