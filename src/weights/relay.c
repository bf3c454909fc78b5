#include "weights/relay.h"

#include <farcopy/backend/array.h>

far_status far_relay_open(far_relay_state *relay, uint64_t serial, uint64_t edition)
{
    relay->serial = serial;
    relay->edition = edition;
    relay->landed = 0;
    return far_shards_export(relay->shards);
}

void far_relay_withdraw(far_relay_state *relay)
{
    far_shards_revoke(relay->shards);
    for (size_t i = 0; i < relay->reader_count; i++)
        far_member_send_number(relay->member, relay->readers[i].id, FAR_WEIGHTS_WITHDRAWN,
                               relay->readers[i].request);
    relay->reader_count = 0;
}

void far_relay_report(far_relay_state *relay)
{
    for (size_t i = 0; i < relay->reader_count; i++) {
        far_relay_reader *reader = &relay->readers[i];
        far_message message = far_message_begin(FAR_WEIGHTS_PROGRESS);
        far_message_number(&message, reader->request);
        far_message_number(&message, reader->told);
        far_message_number(&message, relay->landed);
        far_message_number(&message, relay->checksums != NULL);
        for (size_t piece = reader->told; relay->checksums && piece < relay->landed; piece++)
            far_message_number(&message, relay->checksums[piece]);
        reader->told = relay->landed;
        far_member_send(relay->member, reader->id, &message);
    }
    if (relay->landed == relay->piece_count)
        relay->reader_count = 0;
}

void far_relay_admit(far_relay_state *relay, far_reader *fields)
{
    far_relay_reader reader = {.request = far_read_word(fields)};
    uint64_t serial = far_read_word(fields);
    uint64_t edition = far_read_word(fields);
    if (far_member_add_peer(relay->member, far_read_field(fields), &reader.id) != FAR_OK)
        return;
    if (!relay->shards->is_exported || serial != relay->serial || edition != relay->edition ||
        FAR_RESERVE(relay->readers, relay->reader_capacity, relay->reader_count + 1) != FAR_OK) {
        far_member_send_number(relay->member, reader.id, FAR_WEIGHTS_WITHDRAWN, reader.request);
        return;
    }
    far_message message = far_message_begin(FAR_WEIGHTS_EXPORT);
    far_message_number(&message, reader.request);
    far_shards_write_export(relay->shards, &message);
    FAR_LAYOUT_EACH (box, &relay->shards->layout) {
        if (!far_box_bytes(box))
            continue;
        far_message_number(&message, box->address);
        far_message_number(&message, box->region);
    }
    far_member_send(relay->member, reader.id, &message);
    relay->readers[relay->reader_count++] = reader;
    far_relay_report(relay);
}
