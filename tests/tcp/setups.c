/* The tcp path in the conformance suite, on loopback. */
#include "conformance/conformance.h"

#define OVER_TCP .path = "tcp", .local = &host_medium, .remote = &host_medium

static const setup setups[] = {
    {.name = "tcp", .options = "paths=tcp", OVER_TCP},
    {.name = "tls", .options = "paths=tcp tls=on tcp_streams=3", OVER_TCP},
    {.name = "agents", .options = "paths=tcp tcp_streams=2", .placement = OTHER_AGENT, OVER_TCP},
};

int main(int argc, char **argv)
{
    return conformance_main(argc, argv, setups, FAR_COUNT(setups));
}
