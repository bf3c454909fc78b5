#include "net/exchange/exchange.h"

#include <farcopy/backend/bytes.h>
#include <farcopy/network.h>

static const uint8_t magic[4] = {'f', 'a', 'r', 'L'};
enum { VERSION = 2 };

void far_exchange_write(uint8_t *bytes, far_exchange_head head)
{
    far_writer writer = {.capacity = FAR_EXCHANGE_HEAD_BYTES};
    writer.buffer = bytes;
    far_write_bytes(&writer, magic, sizeof magic);
    far_write_number(&writer, VERSION, 2);
    far_write_number(&writer, head.code, 2);
    far_write_number(&writer, head.length, 8);
}

far_status far_exchange_parse(const uint8_t *bytes, far_exchange_head *head)
{
    if (memcmp(bytes, magic, sizeof magic) != 0)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the other end does not speak the listener's protocol");
    far_reader reader = {bytes + sizeof magic, FAR_EXCHANGE_HEAD_BYTES - sizeof magic, false};
    unsigned version = (unsigned)far_read_number(&reader, 2);
    unsigned code = (unsigned)far_read_number(&reader, 2);
    uint64_t length = far_read_number(&reader, 8);
    if (length > FAR_MAX_LISTENER_BLOB)
        return FAR_FAIL(FAR_ERR_LIMIT, "a listener's blob has at most %u bytes",
                        FAR_MAX_LISTENER_BLOB);
    *head = (far_exchange_head){code, length};
    if (version != VERSION)
        return FAR_FAIL(FAR_ERR_VERSION, "the listener's protocol has version %d here, and not %u",
                        VERSION, version);
    return FAR_OK;
}
