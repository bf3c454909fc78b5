farcopy_add_test(test_lock SOURCES test_lock.c INTERNAL LIBRARIES farcopy_harness)
