# The sanitizers' allocators keep no account that mallinfo2 can read.
farcopy_add_test(growth SOURCES scale.c pool.c blocks.c regions.c peers.c flight.c windows.c INTERNAL
                 LIBRARIES farcopy_harness LABELS unsanitized)
