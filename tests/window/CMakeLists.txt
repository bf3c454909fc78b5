foreach(area groups access layouts locks epochs sync_words failures losses direct races join token)
  farcopy_add_test(window_${area} SOURCES test_${area}.c ranks.c INTERNAL LIBRARIES farcopy_harness)
endforeach()
farcopy_add_test(window_scale SOURCES test_scale.c ranks.c INTERNAL LIBRARIES farcopy_harness
                 ARGS "-*sixty_four*")
farcopy_add_test(window_scale.processes COMMAND window_scale ARGS "*sixty_four*" LABELS slow)
