/* The cases of every storage engine, for those of the `gds` path. */
#include "gds/setups.h"

int main(int argc, char **argv)
{
    return storage_main(argc, argv, setups, FAR_COUNT(setups), NULL, 0);
}
