/* A user's program. It prints the paths that its farcopy has, and the one that a transfer took. */
#include <farcopy/farcopy.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { HALF = 4 << 20 };

static void check(far_status status)
{
    if (status != FAR_OK) {
        fprintf(stderr, "%s\n", far_last_error());
        exit(EXIT_FAILURE);
    }
}

int main(void)
{
    far_agent *agent;
    check(far_agent_create("outside", NULL, &agent));
    far_path_info path = FAR_INIT(path);
    for (size_t i = 0; far_agent_path(agent, i, &path) == FAR_OK; i++)
        printf("has %s\n", path.name);

    static unsigned char memory[2][HALF];
    for (size_t i = 0; i < HALF; i++)
        memory[0][i] = (unsigned char)(i % 251 + 1);
    far_region *region;
    check(far_region_register(agent, memory, sizeof memory, NULL, &region));

    far_block from = {.address = (uintptr_t)memory[0], .length = HALF};
    far_block to = {.address = (uintptr_t)memory[1], .length = HALF};
    far_transfer *transfer;
    far_transfer_info info = FAR_INIT(info);
    check(far_transfer_create(agent, FAR_WRITE, &from, NULL, &to, 1, NULL, &transfer));
    check(far_transfer_post(transfer));
    check(far_transfer_wait(transfer, FAR_FOREVER));
    check(far_transfer_describe(transfer, &info));
    printf("took %s\n", info.path);
    check(far_transfer_release(transfer));
    check(far_agent_destroy(agent));
    return memcmp(memory[0], memory[1], HALF) == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
