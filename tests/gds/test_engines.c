#include "gds/setups.h"

#include <string.h>

#define LINK (2 * FAR_MIB)

/* The memory is a chain of allocations, as an expandable segment of PyTorch's is. Where a block
 * starts decides whether an allocation ends on a page of the file, on a sector, or anywhere. */
static void blocks_may_cross_allocations(void)
{
    static const char *const modes[] = {"paths=gds gds_mode=batch", "paths=gds gds_mode=mt"};
    static const uint64_t starts[] = {0, 512, LINK - 4096, LINK - 77};
    if (gds_lacking())
        skip_because("%s", gds_lacking());
    for (size_t mode = 0; mode < FAR_COUNT(modes); mode++) {
        rig both = rig_open(NULL, modes[mode], &chain_medium, &direct_medium, 4 * LINK);
        for (size_t i = 0; i < 2 * FAR_COUNT(starts); i++) {
            plan *moves =
                plan_create(i % 2 ? FAR_READ : FAR_WRITE, both.memory, NULL, both.file, 1);
            plan_add(moves, starts[i / 2], 4096, 3 * LINK - 4096);
            buffer_fill(plan_source(moves));
            outcome ended = plan_verify(moves, NULL);
            check_that(strcmp(ended.path, "gds") == 0, "it took %s: %s", ended.path, ended.reason);
        }
    }
}

int main(int argc, char **argv)
{
    static const test_case others[] = {TEST(blocks_may_cross_allocations)};
    return storage_main(argc, argv, setups, FAR_COUNT(setups), others, FAR_COUNT(others));
}
