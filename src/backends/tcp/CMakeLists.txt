file(GLOB sources CONFIGURE_DEPENDS *.c)
farcopy_add_backend(tcp ${sources})
