farcopy_add_test(chaos SOURCES soak.c keeper.c mover.c network.c weights.c windows.c INTERNAL
                 LIBRARIES farcopy_tcp_testing farcopy_harness farcopy_allocator)
if(TARGET farcopy_card)
  target_sources(chaos PRIVATE cards.c)
  target_link_libraries(chaos PRIVATE farcopy_card)
else()
  target_sources(chaos PRIVATE no_cards.c)
endif()
