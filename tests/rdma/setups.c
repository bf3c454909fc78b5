/* The conformance suite on the devices that scripts/with-softroce makes. */
#include "conformance/conformance.h"
#include "gpu/media.h"

#include <unistd.h>

static const char *lacks_devices(void)
{
    return access("/sys/class/infiniband/rxe1", F_OK) == 0 ? NULL
                                                           : "it needs scripts/with-softroce";
}

static const char *lacks_gpu(void)
{
    return lacks_devices() ? lacks_devices() : gpu_lacking();
}

#define TWO_RAILS "paths=rdma rdma_devices=rxe0,rxe1 spin=off"
#define ONE_RAIL "paths=rdma rdma_devices=rxe0 spin=off"

static const setup setups[] = {
    {.name = "rdma",
     .path = "rdma",
     .options = TWO_RAILS,
     .local = &host_medium,
     .remote = &host_medium,
     .unavailable = lacks_devices},
    {.name = "rdma_windowless",
     .path = "rdma",
     .options = ONE_RAIL " rdma_windows=off",
     .placement = OTHER_AGENT,
     .local = &mapped_medium,
     .remote = &mapped_medium,
     .unavailable = lacks_devices},
    {.name = "rdma_staged",
     .path = "rdma",
     .options = ONE_RAIL,
     .local = &gpu_medium,
     .remote = &gpu_medium,
     .unavailable = lacks_gpu},
    /* The owner has fewer buffers than a peer asks for. */
    {.name = "rdma_scarce",
     .path = "rdma",
     .options = ONE_RAIL " staging_memory=2M",
     .local = &gpu_medium,
     .remote = &chain_medium,
     .unavailable = lacks_gpu},
};

int main(int argc, char **argv)
{
    return conformance_main(argc, argv, setups, FAR_COUNT(setups));
}
