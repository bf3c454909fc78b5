farcopy_add_test(test_lock SOURCES test_lock.c INTERNAL LIBRARIES farcopy_harness)
farcopy_add_test(test_inbox SOURCES test_inbox.c INTERNAL LIBRARIES farcopy_harness)
farcopy_add_test(bench_lock COMMAND farcopy_cli ARGS bench lock --rounds 1 --round-time 2ms)
