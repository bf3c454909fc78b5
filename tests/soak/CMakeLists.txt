farcopy_add_test(chaos SOURCES soak.c keeper.c mover.c network.c weights.c windows.c INTERNAL
                 LIBRARIES farcopy_tcp_testing farcopy_harness farcopy_allocator)
