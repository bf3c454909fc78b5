/* Stands between two agents on loopback, as the network would: it keeps what passes, and can hold
 * bytes back and deliver them late. Connections are numbered in the order in which they came. */
#ifndef TESTS_TCP_RELAY_H
#define TESTS_TCP_RELAY_H

#include "tcp/duo.h"

typedef struct relay relay;
typedef enum relay_direction { TO_OWNER, TO_CALLER } relay_direction;

/* Opens a duo in this process whose owner advertises a new relay. */
duo *relay_open(relay **made, uint64_t bytes, const char *caller_options,
                const char *owner_options);

unsigned relay_connections(relay *self);

/* Each express connection is followed by its one-way connection. This finds the newest such pair,
 * provided that there has been no bulk connection. */
static inline unsigned relay_express(relay *self)
{
    return (relay_connections(self) - 1) / 2 * 2;
}

/* While bytes are held, so is the news that their sender has closed. */
void relay_hold(relay *self, unsigned connection, relay_direction direction, bool held);

/* Holds all but the first `bytes`. The connection need not have come yet. */
void relay_hold_after(relay *self, unsigned connection, relay_direction direction, size_t bytes);

/* Damages the owner's proof on a connection that is yet to come, so that its handshake fails. */
void relay_spoil_handshake(relay *self, unsigned connection);

/* Damages the byte at `offset`, which must not have passed yet. */
void relay_spoil(relay *self, unsigned connection, relay_direction direction, size_t offset);

/* Closes the caller's side alone, and leaves the owner's as it is. */
void relay_sever(relay *self, unsigned connection);

/* Whether the owner has closed its side. */
bool relay_ended(relay *self, unsigned connection);

size_t relay_held_bytes(relay *self, unsigned connection, relay_direction direction);

/* A copy of all that has come in so far. */
blob relay_record(relay *self, unsigned connection, relay_direction direction);

#endif
