/* The promises hold while a third of the chunks are delayed, reordered or retried. */
#include "conformance/conformance.h"
#include "fault/fault.h"

static void add_noise(void)
{
    fault_install("local", 33);
}

static const setup setups[] = {
    {.name = "noisy_mapped",
     .path = "mapped",
     .local = &mapped_medium,
     .remote = &mapped_medium,
     .begin = add_noise},
    {.name = "noisy_ring",
     .path = "ring",
     .options = "paths=ring",
     .local = &host_medium,
     .remote = &host_medium,
     .begin = add_noise},
};

int main(int argc, char **argv)
{
    return conformance_main(argc, argv, setups, FAR_COUNT(setups));
}
