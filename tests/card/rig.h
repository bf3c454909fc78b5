/* Two connected queue pairs, for the stand-in's own tests. */
#ifndef TESTS_CARD_RIG_H
#define TESTS_CARD_RIG_H

#include "card/card.h"
#include "harness/process.h"

#include <errno.h>
#include <string.h>

enum {
    DEPTH = 8,
    INLINE_BYTES = 32,
    END_BYTES = 1 << 20,
    EVERY_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE |
                   IBV_ACCESS_REMOTE_ATOMIC,
    TO_INIT = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
    TO_RTR = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
             IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
    TO_RTS = IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
             IBV_QP_MAX_QP_RD_ATOMIC,
};

/* A device with one of everything. Its memory holds random bytes. */
typedef struct end {
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    uint8_t *bytes;

    /* What the other end must know. */
    union ibv_gid gid;
    uint16_t lid;
    uint32_t number, rkey;

    struct ibv_qp_attr attr; /* with which it connects, and which a test may change before that */
} end;

extern end here, there;

/* The two devices that FARCOPY_TEST_CARDS names as "NAME,NAME", or null. */
const char *real_cards(void);

void end_open(end *self, int index);
void end_close(void *self);
void end_aim(end *self, const end *other);
int end_move(end *self, enum ibv_qp_state state, int mask);
void end_connect(end *self, const end *other);

/* Starts a fabric, unless the cards are real, and opens `here` and `there` until the case ends. */
void rig_open(const char *settings);
void rig_connect(void);
void rig_start(const char *settings); /* does both */

/* Registers memory until the case ends. */
struct ibv_mr *keep_registered(struct ibv_mr *region);

/* A signalled request of `here`, between the starts of the two ends' memory. It lasts until the
 * case ends. */
struct ibv_send_wr *request(enum ibv_wr_opcode opcode, uint32_t length);
int post(struct ibv_send_wr *first);
int post_receive(end *self, uint32_t length);
struct ibv_wc completion_of(const end *self);

/* Posts a request, and gives the status of the next completion. */
enum ibv_wc_status status_of(struct ibv_send_wr *first);

enum ibv_qp_state state_of(const end *self);
enum ibv_event_type event_of(const end *self);
bool is_readable(int descriptor);

#define check_equal(given, expected) assert_int_equal(given, expected)
#define check_refused(call, error) check(!(call) && errno == (error))

#endif
