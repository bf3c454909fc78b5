/* Names for the values that the stand-in gives. They are the constants' own, and not rdma-core's
 * sentences, which no program should rely on. */
#include "library.h"

#define NAMED(constant) [constant] = #constant

static const char *look_up(const char *const *names, size_t count, unsigned value)
{
    return value < count && names[value] ? names[value] : "unknown";
}

const char *ibv_wc_status_str(enum ibv_wc_status status)
{
    static const char *const names[] = {
        NAMED(IBV_WC_SUCCESS),       NAMED(IBV_WC_LOC_LEN_ERR),      NAMED(IBV_WC_LOC_PROT_ERR),
        NAMED(IBV_WC_WR_FLUSH_ERR),  NAMED(IBV_WC_MW_BIND_ERR),      NAMED(IBV_WC_BAD_RESP_ERR),
        NAMED(IBV_WC_REM_OP_ERR),    NAMED(IBV_WC_REM_INV_REQ_ERR),  NAMED(IBV_WC_REM_ACCESS_ERR),
        NAMED(IBV_WC_RETRY_EXC_ERR), NAMED(IBV_WC_RNR_RETRY_EXC_ERR)};
    return look_up(names, COUNT(names), status);
}

const char *ibv_event_type_str(enum ibv_event_type event)
{
    static const char *const names[] = {
        NAMED(IBV_EVENT_CQ_ERR),        NAMED(IBV_EVENT_QP_FATAL),   NAMED(IBV_EVENT_QP_REQ_ERR),
        NAMED(IBV_EVENT_QP_ACCESS_ERR), NAMED(IBV_EVENT_COMM_EST),   NAMED(IBV_EVENT_PORT_ACTIVE),
        NAMED(IBV_EVENT_PORT_ERR),      NAMED(IBV_EVENT_LID_CHANGE), NAMED(IBV_EVENT_PKEY_CHANGE),
        NAMED(IBV_EVENT_GID_CHANGE)};
    return look_up(names, COUNT(names), event);
}

const char *ibv_port_state_str(enum ibv_port_state port_state)
{
    static const char *const names[] = {NAMED(IBV_PORT_DOWN), NAMED(IBV_PORT_ACTIVE)};
    return look_up(names, COUNT(names), port_state);
}

const char *ibv_node_type_str(enum ibv_node_type node_type)
{
    return node_type == IBV_NODE_CA ? "IBV_NODE_CA" : "unknown";
}
