if(TARGET farcopy_uring)
  target_link_libraries(farcopy_cli PRIVATE farcopy_uring)
  target_compile_definitions(farcopy_cli PRIVATE BENCH_HAS_URING)
endif()
