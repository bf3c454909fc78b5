/* The tcp path in the conformance suite, on loopback. */
#include "conformance/conformance.h"
#include "gpu/media.h"

#define HOST .path = "tcp", .local = &host_medium, .remote = &host_medium
#define GPU .path = "tcp", .local = &gpu_medium, .remote = &gpu_medium, .unavailable = gpu_lacking

static const setup setups[] = {
    {.name = "tcp", .options = "paths=tcp", HOST},
    {.name = "tls", .options = "paths=tcp tls=on tcp_streams=3", HOST},
    {.name = "agents", .options = "paths=tcp tcp_streams=2", .placement = OTHER_AGENT, HOST},
    {.name = "gpu", .options = "paths=tcp", GPU},
    /* Four stages, and more connections than that. */
    {.name = "gpu_scarce", .options = "paths=tcp staging_memory=2M tcp_streams=4 tls=on", GPU},
};

int main(int argc, char **argv)
{
    return conformance_main(argc, argv, setups, FAR_COUNT(setups));
}
