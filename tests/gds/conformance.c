/* The `gds` path in the conformance suite. */
#include "gds/setups.h"

int main(int argc, char **argv)
{
    return conformance_main(argc, argv, setups, FAR_COUNT(setups));
}
