# File regions and the I/O queue, which the two storage backends share.
file(GLOB shared_sources CONFIGURE_DEPENDS *.c)
target_sources(farcopy_objects PRIVATE ${shared_sources})

add_subdirectory(file)
add_subdirectory(gds)
add_subdirectory(s3)
