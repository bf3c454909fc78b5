/* The `file` path in the conformance suite. */
#include "file/setups.h"

int main(int argc, char **argv)
{
    return conformance_main(argc, argv, setups, FAR_COUNT(setups));
}
