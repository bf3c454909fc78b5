/* What a listener (listener.c) and its callers (fetch.c) say to each other, under TLS with a key
 * from the token. docs/wire-format.md gives the layout. */
#ifndef FAR_NET_EXCHANGE_EXCHANGE_H
#define FAR_NET_EXCHANGE_EXCHANGE_H

#include <farcopy/backend/common.h>
#include <farcopy/network.h>

enum { FAR_EXCHANGE_HEAD_BYTES = 16, FAR_EXCHANGE_FETCH = 1, FAR_EXCHANGE_SEND = 2 };

/* `length` bytes follow the head: a blob, or after an error its cause. */
typedef struct far_exchange_head {
    unsigned code; /* a request's kind, or a reply's status */
    size_t length;
} far_exchange_head;

void far_exchange_write(uint8_t *bytes, far_exchange_head head);

/* Fills `*head` even when it gives FAR_ERR_VERSION, since every version has this layout. */
far_status far_exchange_parse(const uint8_t *bytes, far_exchange_head *head);

/* listener.c: far_listener_create and far_listener_publish in one, so that no caller comes between
 * them. */
far_status far_listener_create_publishing(far_agent *agent, const far_listener_options *options,
                                          const void *blob, size_t length, far_listener **listener);

#endif
