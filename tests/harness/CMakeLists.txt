# An object library, so that its hooks for the sanitizers are linked though nothing calls them.
add_library(farcopy_harness OBJECT buffer.c census.c gathering.c node.c plan.c process.c test.c)
target_link_libraries(farcopy_harness PUBLIC farcopy_testing)

add_library(farcopy_allocator OBJECT allocator.c)
target_link_libraries(farcopy_allocator PUBLIC farcopy_testing)
foreach(function malloc calloc realloc reallocarray aligned_alloc posix_memalign strdup)
  target_link_options(farcopy_allocator INTERFACE LINKER:--wrap=${function})
endforeach()
