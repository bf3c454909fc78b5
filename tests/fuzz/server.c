/* A live owner in this process, and a caller that has its secret and sends the input as requests.
 * The regions are on the heap, so that AddressSanitizer sees a byte beyond either. */
#include "fuzz/fuzz.h"
#include "tcp/raw.h"

#include <stdlib.h>
#include <sys/socket.h>

enum { REGION_BYTES = 5000, PAINT = 0x5a };

static far_agent *agent;
static uint16_t port;
static uint8_t *memory[2]; /* peers may write to the first alone */

static void seed_requests(uint64_t key)
{
    uint8_t bytes[256] = {0};
    far_writer writer = {.buffer = bytes, .capacity = sizeof bytes};
    raw_write_move(&writer, FAR_TCP_READ, key, 100, 4000);
    raw_write_move(&writer, FAR_TCP_WRITE, key, REGION_BYTES - 16, 16);
    writer.used += 16;
    fuzz_seed(bytes, writer.used);
    static const far_tcp_header others[] = {{FAR_TCP_NOTIFY, 0, 16, 8, 0},
                                            {FAR_TCP_PING, 0, 0, 0, 0},
                                            {FAR_TCP_FENCE, 0, 8, 0, 0},
                                            {FAR_TCP_CALL, 0, 8, 64, 0}};
    for (size_t i = 0; i < FAR_COUNT(others); i++) {
        memset(bytes, 0, sizeof bytes);
        writer.used = 0;
        far_tcp_write_header(&writer, &others[i]);
        fuzz_seed(bytes, writer.used + others[i].fields + others[i].payload);
    }
}

void fuzz_prepare(void)
{
    agent = fuzz_agent("owner");
    far_path_info info = FAR_INIT(info);
    for (size_t i = 0; !info.name || strcmp(info.name, "tcp") != 0; i++)
        require(far_agent_path(agent, i, &info) == FAR_OK);
    port = (uint16_t)strtoul(info.detail + strlen("port "), NULL, 10);
    for (size_t i = 0; i < FAR_COUNT(memory); i++) {
        far_region *region;
        far_region_options options = {sizeof options, i ? FAR_REGION_NO_REMOTE_WRITE : 0,
                                      FAR_KIND_HOST};
        require((memory[i] = malloc(REGION_BYTES)));
        memset(memory[i], PAINT, REGION_BYTES);
        require(far_region_register(agent, memory[i], REGION_BYTES, &options, &region) == FAR_OK);
        seed_requests(far_region_view_of(region)->key);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length)
{
    far_channel channel = raw_connect(port);
    require(raw_prove(&channel, far_agent_identity(agent), length % 2, NULL) == FAR_OK);
    (void)raw_send(&channel, bytes, length); /* it may hang up at any point */
    (void)shutdown(channel.descriptor, SHUT_WR);
    require(raw_drain(&channel) >= 0);
    far_channel_close(&channel);
    for (size_t i = 0; i < REGION_BYTES; i++)
        require(memory[1][i] == PAINT);
    return 0;
}
