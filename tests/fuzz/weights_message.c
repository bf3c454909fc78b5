/* The messages of the weights' protocol, as they are once they have been decrypted. An input is
 * messages with a byte for the length of each. They go to a directory, and to a subscriber that has
 * asked a relay for its export. No metadata is valid, so no address is ever dialled. */
#include "fuzz/fuzz.h"
#include "weights/subscriber.h"

#include <stdlib.h>

enum { RELAY = 77, REQUEST = 1 };

static far_member *publisher; /* a publisher begins with its member */
static far_subscriber *subscriber;

static void add_seed(far_message *seed, const uint64_t *words, uint8_t count)
{
    uint8_t length = count * sizeof *words;
    far_message_raw(seed, &length, 1);
    far_message_raw(seed, words, length);
}

#define ADD_SEED(seed, ...)                                                                        \
    add_seed((seed), (uint64_t[]){__VA_ARGS__}, FAR_COUNT(((uint64_t[]){__VA_ARGS__})))

void fuzz_prepare(void)
{
    static uint8_t memory[64];
    far_shard shard = {sizeof shard, "w", "uint8", 1, 1, memory, .shape = (uint64_t[]){64}};
    far_agent_options agent = {.size = sizeof agent, .interfaces = "lo", .log = "off"};
    far_weights_options options = {.size = sizeof options, .agent = &agent, .token = "fuzz"};
    far_publisher *made;
    require(far_publisher_create("127.0.0.1:0", &shard, 1, &options, &made) == FAR_OK);
    publisher = (void *)made;
    require(far_subscriber_create(NULL, &shard, 1, &options, &subscriber) == FAR_OK);

    far_message seed = {0};
    ADD_SEED(&seed, FAR_WEIGHTS_LAYOUT, 0, 1, 0, 0);
    ADD_SEED(&seed, FAR_WEIGHTS_PUBLISH, 1, 8, 1, 0);
    ADD_SEED(&seed, FAR_WEIGHTS_WANT, 1, 0, 9, 1);
    ADD_SEED(&seed, FAR_WEIGHTS_JOIN, 1, 1, 1, 3, 0, 0, 0, 0, 0);
    ADD_SEED(&seed, FAR_WEIGHTS_RETRACT, 1);
    ADD_SEED(&seed, FAR_WEIGHTS_EXPORT, REQUEST, 8, 1, 0, 4096, 0);
    ADD_SEED(&seed, FAR_WEIGHTS_PROGRESS, REQUEST, 0, 1, 1, 5);
    ADD_SEED(&seed, FAR_WEIGHTS_FOLLOW, 1, 1, 1, 0);
    ADD_SEED(&seed, FAR_WEIGHTS_REFUSAL, 0, 4, 8, 0x41);
    fuzz_seed(seed.bytes, seed.length);
    free(seed.bytes);
}

static void deliver(far_member *member, uint64_t sender, far_reader fields)
{
    far_message_type type = (far_message_type)far_read_word(&fields);
    /* The directory would forget its one member for good. */
    if (type != FAR_WEIGHTS_BYE)
        member->ops->receive(member, sender, type, &fields);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length)
{
    far_lock(&publisher->lock);
    far_lock(&subscriber->member.lock);
    subscriber->step = FAR_SUBSCRIPTION_FOLLOWING;
    subscriber->upstream.id = RELAY;
    subscriber->request = REQUEST;
    for (far_reader input = {bytes, length, false}; input.left && !input.failed;) {
        size_t size = far_read_number(&input, 1);
        const uint8_t *message = far_read_bytes(&input, size);
        far_reader fields = {message, message ? size : 0, false};
        deliver(publisher, publisher->id, fields);
        deliver(&subscriber->member, RELAY, fields);
    }
    require(!subscriber->pull.changed);
    far_subscription_end(subscriber, FAR_FAIL(FAR_ERR_CANCELLED, "the input has ended"));
    far_unlock(&subscriber->member.lock);
    far_unlock(&publisher->lock);
    return 0;
}
