/* A KV cache handoff between two processes, as in disaggregated inference.
 *
 * The prefill process writes a prompt's keys and values into random pages of its cache, and sends
 * the page table. The decode process pulls those pages, of every layer, into pages of its own with
 * one transfer, whose notification tells prefill that it may reuse them. Decode checks every byte.
 */
#include <farcopy/farcopy.h>

#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

/* One of eight shards of Llama 3 8B: a KV head of 128 bfloat16 values, in pages of 16 tokens. */
enum {
    PLANES = 32 * 2, /* layers, each with keys and values */
    PAGE_TOKENS = 16,
    BLOCK_BYTES = PAGE_TOKENS * 128 * 2, /* a page in one plane */
    CACHE_PAGES = 1024,
    CACHE_BLOCKS = PLANES * CACHE_PAGES,
    PROMPT_PAGES = 512,
    PROMPT_BLOCKS = PLANES * PROMPT_PAGES,
    PROMPTS = 7,
};

#define CACHE_BYTES ((size_t)CACHE_BLOCKS * BLOCK_BYTES)

struct server {
    int socket; /* to the other process */
    far_agent *agent;
    far_queue *inbox;
    far_peer *peer;
    uint64_t (*cache)[BLOCK_BYTES / sizeof(uint64_t)];
    uint32_t pages[CACHE_PAGES]; /* the present prompt has the first PROMPT_PAGES */
};

static const char *role = "decode";

static void require(bool holds, const char *what)
{
    if (holds)
        return;
    fprintf(stderr, "kv_handoff: %s: %s\n", role, what);
    exit(EXIT_FAILURE);
}

static void check(far_status status)
{
    require(status == FAR_OK, far_last_error());
}

/* Metadata travels by any private means that the program has; here that is a socket. */
static void meet(struct server *server)
{
    void *mine;
    size_t length;
    check(far_agent_metadata(server->agent, NULL, 0, &mine, &length));
    ssize_t sent = send(server->socket, mine, length, MSG_NOSIGNAL);
    require(sent == (ssize_t)length, "cannot send metadata");
    far_free(mine);

    char theirs[65536];
    ssize_t received = recv(server->socket, theirs, sizeof theirs, 0);
    require(received > 0, "the other process sent no metadata");
    check(far_peer_add(server->agent, theirs, (size_t)received, &server->peer));
}

static void start(struct server *server)
{
    far_agent_options options = FAR_INIT(options);
    options.interfaces = "lo"; /* both processes are on this host */
    check(far_agent_create(role, &options, &server->agent));
    check(far_agent_queue(server->agent, &server->inbox));

    /* Any memory would do. That from farcopy's allocator takes the fastest path. */
    void *memory;
    far_region *region;
    check(far_memory_allocate(CACHE_BYTES, &memory));
    check(far_region_register(server->agent, memory, CACHE_BYTES, NULL, &region));
    server->cache = memset(memory, 0, CACHE_BYTES); /* takes the page faults now */
    for (uint32_t page = 0; page < CACHE_PAGES; page++)
        server->pages[page] = page;
    meet(server);
}

static void stop(struct server *server)
{
    check(far_queue_release(server->inbox));
    check(far_agent_destroy(server->agent));
    check(far_memory_free(server->cache));
}

/* Waits for a notification, or for the other process to hang up. */
static far_notification *receive(struct server *server)
{
    struct pollfd watched[] = {{.events = POLLIN}, {.fd = server->socket, .events = POLLIN}};
    check(far_queue_descriptor(server->inbox, &watched[0].fd));
    require(poll(watched, 2, -1) > 0, "cannot poll");

    far_event event;
    size_t count;
    far_status status = far_queue_wait(server->inbox, &event, 1, 0, &count);
    require(status != FAR_PENDING, "the other process has gone");
    check(status);
    return event.notification;
}

/* A cache that has been in use for a while hands out its pages in no order. */
static void allocate_pages(struct server *server)
{
    for (size_t i = 0; i < PROMPT_PAGES; i++) {
        size_t other = i + (size_t)random() % (CACHE_PAGES - i);
        uint32_t page = server->pages[other];
        server->pages[other] = server->pages[i];
        server->pages[i] = page;
    }
}

/* Where in a cache the prompt's block numbered `block` lies. */
static uint32_t block_index(const uint32_t *pages, uint32_t block)
{
    return block / PROMPT_PAGES * CACHE_PAGES + pages[block % PROMPT_PAGES];
}

/* Stands in for the model. No two words of a run are alike. */
static uint64_t computed(uint64_t prompt, uint64_t block, uint64_t word)
{
    return ((prompt + 1) << 40 | block << 16 | word) * UINT64_C(0x9e3779b97f4a7c15);
}

static void prefill(struct server *server)
{
    for (uint32_t prompt = 0; prompt < PROMPTS; prompt++) {
        allocate_pages(server);
        for (uint32_t block = 0; block < PROMPT_BLOCKS; block++) {
            uint64_t *words = server->cache[block_index(server->pages, block)];
            for (size_t word = 0; word < BLOCK_BYTES / sizeof *words; word++)
                words[word] = computed(prompt, block, word);
        }
        check(far_notify(server->agent, server->peer, server->pages,
                         PROMPT_PAGES * sizeof *server->pages));
        far_free(receive(server)); /* the pages are free again */
    }
}

/* Done once: from then on a block is an index into this list. */
static far_list *list_cache(far_agent *agent, far_peer *peer, uint64_t address)
{
    far_run run = {address, .length = BLOCK_BYTES, .stride = BLOCK_BYTES, .count = CACHE_BLOCKS};
    far_list *list;
    check(far_list_create_runs(agent, peer, FAR_KIND_MEMORY, &run, 1, &list));
    return list;
}

/* Returns the speed in GB/s. */
static double pull(struct server *server, far_list *local, far_list *remote, const uint32_t *pages)
{
    static uint32_t to[PROMPT_BLOCKS];
    static uint32_t from[PROMPT_BLOCKS];
    for (uint32_t block = 0; block < PROMPT_BLOCKS; block++) {
        to[block] = block_index(server->pages, block);
        from[block] = block_index(pages, block);
    }

    far_transfer_options options = FAR_INIT(options);
    options.notification = "pulled";
    options.notification_length = 6;
    far_transfer *transfer;
    check(far_transfer_make(FAR_READ, local, to, remote, from, PROMPT_BLOCKS, &options, &transfer));
    check(far_transfer_post(transfer));
    check(far_transfer_wait(transfer, FAR_FOREVER)); /* fails by itself if it makes no progress */

    far_transfer_info info = FAR_INIT(info);
    check(far_transfer_describe(transfer, &info));
    double speed = (double)info.bytes / (double)info.transfer_time;
    printf("  %7.1f ms  %6.2f GB/s  on the %s path\n", (double)info.transfer_time / 1e6, speed,
           info.path);
    check(far_transfer_release(transfer));
    return speed;
}

static void verify(const struct server *server, uint32_t prompt)
{
    for (uint32_t block = 0; block < PROMPT_BLOCKS; block++) {
        const uint64_t *words = server->cache[block_index(server->pages, block)];
        for (size_t word = 0; word < BLOCK_BYTES / sizeof *words; word++)
            require(words[word] == computed(prompt, block, word), "a wrong byte arrived");
    }
}

static int by_speed(const void *left, const void *right)
{
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

/* Returns the median speed. */
static double decode(struct server *server)
{
    far_region_info their_cache = FAR_INIT(their_cache);
    size_t regions;
    check(far_peer_regions(server->peer, &their_cache, 1, &regions));
    far_list *local = list_cache(server->agent, NULL, (uintptr_t)server->cache);
    far_list *remote = list_cache(server->agent, server->peer, their_cache.address);

    printf("Handing over %d prompts of %d tokens, each %d scattered blocks of %d KiB (%d MiB)\n",
           PROMPTS, PROMPT_PAGES * PAGE_TOKENS, PROMPT_BLOCKS, BLOCK_BYTES >> 10,
           PROMPT_BLOCKS * BLOCK_BYTES >> 20);
    double speeds[PROMPTS];
    for (uint32_t prompt = 0; prompt < PROMPTS; prompt++) {
        far_notification *table = receive(server);
        uint32_t their_pages[PROMPT_PAGES];
        require(table->length == sizeof their_pages, "that is no page table");
        memcpy(their_pages, table->message, sizeof their_pages);
        far_free(table);

        allocate_pages(server);
        speeds[prompt] = pull(server, local, remote, their_pages);
        verify(server, prompt);
    }
    check(far_list_release(local));
    check(far_list_release(remote));
    qsort(speeds, PROMPTS, sizeof *speeds, by_speed);
    return speeds[PROMPTS / 2];
}

int main(void)
{
    int ends[2];
    require(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0, "cannot make a socket");
    pid_t child = fork();
    require(child >= 0, "cannot start the prefill process");
    if (child == 0)
        role = "prefill";
    close(ends[child != 0]);
    srandom((unsigned)getpid());

    struct server server = {.socket = ends[child == 0]};
    start(&server);
    if (child == 0) {
        prefill(&server);
        /* Decode's last transfer ends when it hears that its notification is here. */
        require(recv(server.socket, &(char){0}, 1, 0) == 0, "decode did not hang up");
        stop(&server);
        return EXIT_SUCCESS;
    }

    double speed = decode(&server);
    close(server.socket);
    stop(&server);
    int ending;
    require(waitpid(child, &ending, 0) == child && ending == 0, "the prefill process failed");
    printf("Every byte is right. Median speed: %.2f GB/s\n", speed);
    return EXIT_SUCCESS;
}
