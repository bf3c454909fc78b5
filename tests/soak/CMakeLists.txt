farcopy_add_test(chaos SOURCES soak.c keeper.c mover.c windows.c INTERNAL
                 LIBRARIES farcopy_harness farcopy_allocator)
