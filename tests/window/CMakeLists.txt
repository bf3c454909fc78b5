foreach(area groups access layouts locks epochs sync_words failures losses direct races scale join token)
  farcopy_add_test(window_${area} SOURCES test_${area}.c ranks.c INTERNAL LIBRARIES farcopy_harness)
endforeach()
