farcopy_add_test(test_cache SOURCES test_cache.c fake.c INTERNAL LIBRARIES farcopy_harness)
farcopy_add_test(test_cache_model SOURCES test_model.c fake.c INTERNAL LIBRARIES farcopy_harness)
