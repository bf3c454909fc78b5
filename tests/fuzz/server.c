/* A live owner in this process, and a caller that has its secret and sends the input as requests.
 * The regions are on the heap, so that AddressSanitizer sees a byte beyond either. */
#include "core/agent.h"
#include "fuzz/fuzz.h"
#include "tcp/raw.h"

#include <stdlib.h>
#include <sys/socket.h>

enum { REGION_BYTES = 5000, PAINT = 0x5a };

static far_agent *agent;
static far_queue *queue;
static uint16_t port;
static uint8_t *memory[2]; /* peers may write to the first alone */

static void seed_requests(uint64_t key)
{
    uint8_t bytes[256] = {0};
    far_writer writer = {.buffer = bytes, .capacity = sizeof bytes};
    raw_write_move(&writer, FAR_NET_READ, key, 100, 4000);
    raw_write_move(&writer, FAR_NET_WRITE, key, REGION_BYTES - 16, 16);
    writer.used += 16;
    fuzz_seed(bytes, writer.used);
    static const far_net_header others[] = {{FAR_NET_NOTIFY, 0, 16, 8, 0},
                                            {FAR_NET_PING, 0, 0, 0, 0},
                                            {FAR_NET_FENCE, 0, 8, 0, 0},
                                            {FAR_NET_BARRIER, 0, 16, 0, 0},
                                            {FAR_NET_CALL, 0, 8, 64, 0}};
    for (size_t i = 0; i < FAR_COUNT(others); i++) {
        memset(bytes, 0, sizeof bytes);
        writer.used = 0;
        far_net_write_header(&writer, &others[i]);
        fuzz_seed(bytes, writer.used + others[i].fields + others[i].payload);
    }
}

static void write_piece(far_writer *writer, uint64_t floor, uint64_t offset, const uint8_t *stream,
                        uint32_t length)
{
    far_net_write_header(writer, &(far_net_header){.kind = FAR_NET_UNCONFIRMED,
                                                   .fields = FAR_PIECE_HEADER_BYTES + length});
    far_piece_header_write(writer, &(far_piece_header){1, floor, offset});
    far_write_bytes(writer, stream + offset, length);
}

/* Pieces that split a record, overlap, leave a gap and raise the floor, each with a receipt. */
static void seed_posted_notifications(void)
{
    static const uint8_t stream[] = "\3\0\0\0one\0\0\0\0\5\0\0\0three\4\0\0\0four";
    static const uint32_t pieces[][3] = {{0, 0, 17}, {0, 7, 19}, {0, 27, 1}, {20, 20, 8}};
    uint8_t bytes[1024];
    far_writer writer = {.buffer = bytes, .capacity = sizeof bytes};
    for (size_t i = 0; i < FAR_COUNT(pieces); i++) {
        uint8_t request[FAR_RECEIPT_REQUEST_BYTES];
        write_piece(&writer, pieces[i][0], pieces[i][1], stream, pieces[i][2]);
        far_receipt_request_write(request, 1, pieces[i][0]);
        far_net_write_header(&writer, &(far_net_header){FAR_NET_CALL, 0, 8, sizeof request, 0});
        far_write_number(&writer, FAR_RECEIPT_BYTES, 8);
        far_write_bytes(&writer, request, sizeof request);
        fuzz_seed(bytes, writer.used);
    }
}

/* Otherwise a later input's notifications would be taken for repeats, or find the queue full. */
static void forget_notifications(void)
{
    far_lock(&agent->reassemblies.lock);
    far_reassemblies_free(&agent->reassemblies);
    far_unlock(&agent->reassemblies.lock);
    far_event event;
    for (size_t count; far_queue_wait(queue, &event, 1, 0, &count) == FAR_OK;) {
        require(((const char *)event.notification->message)[event.notification->length] == '\0');
        far_free(event.notification);
    }
}

void fuzz_prepare(void)
{
    agent = fuzz_agent("owner");
    require(far_agent_queue(agent, &queue) == FAR_OK);
    seed_posted_notifications();
    void *blob; /* making it opens the port */
    require(far_agent_metadata(agent, NULL, 0, &blob, &(size_t){0}) == FAR_OK);
    far_free(blob);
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
    forget_notifications();
    for (size_t i = 0; i < REGION_BYTES; i++)
        require(memory[1][i] == PAINT);
    return 0;
}
