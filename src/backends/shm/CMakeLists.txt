file(GLOB sources CONFIGURE_DEPENDS *.c gpu_ipc/*.c)
farcopy_add_backend(shm ${sources})
