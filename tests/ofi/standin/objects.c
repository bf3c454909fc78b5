/* Fabrics, domains, address vectors, completion queues and endpoints. */
#include "ofi/standin/standin.h"

#include <sys/eventfd.h>
#include <unistd.h>

/* These are from fi_endpoint.h, fi_ext.h and fi_cxi_ext.h of release 1.22. */
enum { CUDA_API_PERMITTED = FI_OPT_FI_HMEM_P2P + 2, SHARED_MEMORY_PERMITTED };
enum { EFA_RNR_RETRY = -(0xefa << 16), EFA_EMULATED_READ, EFA_EMULATED_WRITE };
enum {
    CXI_SET_TCLASS = -(0xccc << 16),
    CXI_SET_MSG_ORDER,
    CXI_NIC_REFRESH_ATTR,
    CXI_SET_MR_MATCH_EVENTS,
    CXI_GET_MR_MATCH_EVENTS,
    CXI_SET_OPTIMIZED_MRS,
    CXI_GET_OPTIMIZED_MRS,
    CXI_SET_PROV_KEY_CACHE,
};

#define LOCKED(statement)                                                                          \
    do {                                                                                           \
        pthread_mutex_lock(&fabric_lock);                                                          \
        statement;                                                                                 \
        pthread_mutex_unlock(&fabric_lock);                                                        \
    } while (0)

void *allocate(size_t size)
{
    void *made = calloc(1, size);
    RULE(made);
    return made;
}

/* ---- Address vectors ---- */

static int close_vector(struct fid *fid)
{
    LOCKED(((vector *)fid)->domain->children--);
    free(fid);
    return 0;
}

static int insert(struct fid_av *fid, const void *name, size_t count, fi_addr_t *address,
                  uint64_t flags, void *context)
{
    vector *self = (vector *)fid;
    RULE(count == 1 && !flags && !context && self->count < MOST_PEERS);
    LOCKED(memcpy(&self->names[ *address = self->count++], name, sizeof(uint64_t)));
    return 1;
}

static int open_vector(struct fid_domain *owner, struct fi_av_attr *wanted, struct fid_av **result,
                       void *context)
{
    static struct fi_ops ops = {.size = sizeof ops, .close = close_vector};
    static struct fi_ops_av calls = {.size = sizeof calls, .insert = insert};
    RULE(!wanted->flags);
    vector *made = allocate(sizeof *made);
    made->fid = (struct fid_av){{FI_CLASS_AV, context, &ops}, &calls};
    made->domain = (domain *)owner;
    LOCKED(made->domain->children++);
    *result = &made->fid;
    return 0;
}

/* ---- Completion queues ---- */

static int close_queue(struct fid *fid)
{
    queue *self = (queue *)fid;
    RULE(!self->endpoint);
    for (request *each = TAILQ_FIRST(&self->done), *next; each; each = next) {
        next = TAILQ_NEXT(each, entry);
        free(each);
    }
    if (self->signal >= 0)
        close(self->signal);
    LOCKED(self->domain->children--);
    free(self);
    return 0;
}

static int get_wait_object(struct fid *fid, int command, void *argument)
{
    RULE(command == FI_GETWAIT && ((queue *)fid)->signal >= 0);
    *(int *)argument = ((queue *)fid)->signal;
    return 0;
}

static ssize_t read_queue(struct fid_cq *fid, void *entries, size_t capacity)
{
    queue *self = (queue *)fid;
    size_t count = 0;
    pthread_mutex_lock(&fabric_lock);
    card_poll(self->endpoint);
    request *first = TAILQ_FIRST(&self->done);
    for (request *next; first && !first->error && count < capacity; first = next) {
        next = TAILQ_NEXT(first, entry);
        ((struct fi_cq_entry *)entries)[count++].op_context = first->context;
        TAILQ_REMOVE(&self->done, first, entry);
        free(first);
    }
    pthread_mutex_unlock(&fabric_lock);
    return count ? (ssize_t)count : first ? -FI_EAVAIL : -FI_EAGAIN;
}

static ssize_t read_error(struct fid_cq *fid, struct fi_cq_err_entry *entry, uint64_t flags)
{
    queue *self = (queue *)fid;
    pthread_mutex_lock(&fabric_lock);
    request *first = TAILQ_FIRST(&self->done);
    RULE(first && first->error && !flags && !entry->err_data_size);
    TAILQ_REMOVE(&self->done, first, entry);
    pthread_mutex_unlock(&fabric_lock);
    *entry = (struct fi_cq_err_entry){
        .op_context = first->context, .err = first->error, .prov_errno = first->error};
    free(first);
    return 1;
}

static const char *describe_error(struct fid_cq *fid, int error, const void *data, char *text,
                                  size_t size)
{
    (void)data;
    if (((queue *)fid)->domain->cxi && error == FI_EINVAL)
        return "ENTRY_NOT_FOUND";
    snprintf(text, size, "status %d", error);
    return text;
}

static int open_queue(struct fid_domain *owner, struct fi_cq_attr *wanted, struct fid_cq **result,
                      void *context)
{
    static struct fi_ops ops = {
        .size = sizeof ops, .close = close_queue, .control = get_wait_object};
    static struct fi_ops_cq calls = {.size = sizeof calls,
                                     .read = read_queue,
                                     .readerr = read_error,
                                     .strerror = describe_error};
    RULE(wanted->format == FI_CQ_FORMAT_CONTEXT);
    if (wanted->wait_obj != FI_WAIT_NONE && !((domain *)owner)->cxi)
        return -FI_ENOSYS;
    queue *made = allocate(sizeof *made);
    made->fid = (struct fid_cq){{FI_CLASS_CQ, context, &ops}, &calls};
    made->domain = (domain *)owner;
    made->signal = wanted->wait_obj == FI_WAIT_FD ? eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC) : -1;
    TAILQ_INIT(&made->done);
    LOCKED(made->domain->children++);
    *result = &made->fid;
    return 0;
}

static int try_wait(struct fid_fabric *fabric, struct fid **fids, int count)
{
    queue *self = (queue *)fids[0];
    RULE(fabric && count == 1 && self->signal >= 0);
    bool empty;
    eventfd_read(self->signal, &(eventfd_t){0});
    LOCKED(empty = TAILQ_EMPTY(&self->done));
    return empty ? 0 : -FI_EAGAIN;
}

/* ---- Event queues ---- */

static int close_plainly(struct fid *fid)
{
    free(fid);
    return 0;
}

static ssize_t read_event_error(struct fid_eq *fid, struct fi_eq_err_entry *entry, uint64_t flags)
{
    event_queue *self = (event_queue *)fid;
    bool any;
    RULE(!flags && !entry->err_data_size);
    LOCKED(self->errors -= (any = self->errors > 0));
    entry->err = FI_EINVAL;
    return any ? (ssize_t)sizeof *entry : -FI_EAGAIN;
}

static int open_event_queue(struct fid_fabric *fabric, struct fi_eq_attr *wanted,
                            struct fid_eq **result, void *context)
{
    static struct fi_ops ops = {.size = sizeof ops, .close = close_plainly};
    static struct fi_ops_eq calls = {.size = sizeof calls, .readerr = read_event_error};
    RULE(fabric && wanted->wait_obj == FI_WAIT_NONE);
    event_queue *made = allocate(sizeof *made);
    made->fid = (struct fid_eq){{FI_CLASS_EQ, context, &ops}, &calls};
    *result = &made->fid;
    return 0;
}

/* ---- Endpoints ---- */

static int close_endpoint(struct fid *fid)
{
    endpoint *self = (endpoint *)fid;
    LOCKED(self->domain->closing = !self->domain->cxi);
    usleep(200);
    pthread_mutex_lock(&fabric_lock);
    self->domain->closing = false;
    RULE(self->bound_regions == 0);
    if (self->name)
        card_detach(self);
    if (self->queue)
        self->queue->endpoint = NULL;
    self->domain->children--;
    pthread_mutex_unlock(&fabric_lock);
    free(self);
    return 0;
}

static int bind_endpoint(struct fid *fid, struct fid *to, uint64_t flags)
{
    endpoint *self = (endpoint *)fid;
    RULE(!self->name && flags == (to->fclass == FI_CLASS_CQ ? FI_TRANSMIT | FI_RECV : 0));
    if (to->fclass == FI_CLASS_CQ)
        (self->queue = (queue *)to)->endpoint = self;
    else if (to->fclass == FI_CLASS_EQ)
        self->events = (event_queue *)to;
    else
        self->peers = (vector *)to;
    return 0;
}

static int enable_endpoint(struct fid *fid, int command, void *argument)
{
    endpoint *self = (endpoint *)fid;
    RULE(command == FI_ENABLE && !argument && self->queue && self->peers);
    RULE(self->domain->cxi || self->events); /* or EFA would abort on the first stray error */
    LOCKED(card_attach(self));
    return 0;
}

static int get_option(fid_t fid, int level, int name, void *value, size_t *size)
{
    const domain *owner = ((endpoint *)fid)->domain;
    if (owner->cxi || (name != EFA_EMULATED_READ && name != EFA_EMULATED_WRITE))
        return -FI_ENOPROTOOPT;
    RULE(level == FI_OPT_ENDPOINT && *size >= sizeof(bool));
    *(bool *)value = name == EFA_EMULATED_WRITE && owner->emulates_writes;
    *size = sizeof(bool);
    return 0;
}

static int set_option(fid_t fid, int level, int name, const void *value, size_t size)
{
    endpoint *self = (endpoint *)fid;
    RULE(level == FI_OPT_ENDPOINT && size == sizeof(bool) && !self->name);
    if (name == SHARED_MEMORY_PERMITTED)
        self->uses_shm = *(const bool *)value;
    else if (name != CUDA_API_PERMITTED)
        return -FI_ENOPROTOOPT;
    else if (self->domain->lacks_p2p)
        return -FI_EOPNOTSUPP;
    else
        self->uses_cuda = *(const bool *)value;
    return 0;
}

static int get_name(fid_t fid, void *name, size_t *size)
{
    const endpoint *self = (endpoint *)fid;
    RULE(self->name && *size >= sizeof self->name);
    memcpy(name, &self->name, *size = sizeof self->name);
    return 0;
}

static ssize_t post_read(struct fid_ep *fid, const struct fi_msg_rma *message, uint64_t flags)
{
    ssize_t result;
    RULE(flags == FI_COMPLETION);
    LOCKED(result = card_post((endpoint *)fid, message, false));
    return result;
}

static ssize_t post_write(struct fid_ep *fid, const struct fi_msg_rma *message, uint64_t flags)
{
    ssize_t result;
    RULE(flags == (FI_COMPLETION | FI_DELIVERY_COMPLETE));
    LOCKED(result = card_post((endpoint *)fid, message, true));
    return result;
}

static int open_endpoint(struct fid_domain *owner, struct fi_info *info, struct fid_ep **result,
                         void *context)
{
    static struct fi_ops ops = {.size = sizeof ops,
                                .close = close_endpoint,
                                .bind = bind_endpoint,
                                .control = enable_endpoint};
    static struct fi_ops_ep options = {
        .size = sizeof options, .getopt = get_option, .setopt = set_option};
    static struct fi_ops_cm names = {.size = sizeof names, .getname = get_name};
    static struct fi_ops_rma moves = {
        .size = sizeof moves, .readmsg = post_read, .writemsg = post_write};
    RULE(info->caps & FI_RMA);
    endpoint *made = allocate(sizeof *made);
    made->fid = (struct fid_ep){
        .fid = {FI_CLASS_EP, context, &ops}, .ops = &options, .cm = &names, .rma = &moves};
    made->domain = (domain *)owner;
    made->uses_shm = made->uses_cuda = !made->domain->cxi;
    TAILQ_INIT(&made->requests);
    LOCKED(made->domain->children++);
    *result = &made->fid;
    return 0;
}

/* ---- Domains and fabrics ---- */

static int close_domain(struct fid *fid)
{
    domain *self = (domain *)fid;
    RULE(self->children == 0);
    free((void *)self->regions);
    free(self);
    card_release();
    return 0;
}

static int control_domain(struct fid *fid, int command, void *argument)
{
    domain *self = (domain *)fid;
    RULE(self->cxi && self->children == 0);
    if (command == CXI_SET_MR_MATCH_EVENTS)
        self->match_events = *(bool *)argument;
    else if (command == CXI_SET_OPTIMIZED_MRS)
        self->optimized = *(bool *)argument;
    else if (command != CXI_SET_PROV_KEY_CACHE)
        return -FI_EINVAL;
    return 0;
}

static int enable_hybrid(struct fid *fid, bool enable)
{
    RULE(((domain *)fid)->children == 0);
    ((domain *)fid)->hybrid = enable;
    return 0;
}

static int open_extension(struct fid *fid, const char *name, uint64_t flags, void **found,
                          void *context)
{
    static struct {
        void *cntr_read, *topology;
        int (*enable_hybrid_mr_desc)(struct fid *, bool);
    } calls = {.enable_hybrid_mr_desc = enable_hybrid};
    RULE(((domain *)fid)->cxi && strcmp(name, "dom_ops_v3") == 0 && !flags && !context);
    *found = &calls;
    return 0;
}

bool plays(const char *card)
{
    const char *chosen = getenv("STANDIN_FABRIC");
    return chosen && strcmp(chosen, card) == 0;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **result,
                       void *context)
{
    static struct fi_ops ops = {.size = sizeof ops,
                                .close = close_domain,
                                .control = control_domain,
                                .ops_open = open_extension};
    static struct fi_ops_domain calls = {.size = sizeof calls,
                                         .av_open = open_vector,
                                         .cq_open = open_queue,
                                         .endpoint = open_endpoint};
    static struct fi_ops_mr memory = {.size = sizeof memory, .regattr = register_region};
    RULE(fabric && info->domain_attr->threading == FI_THREAD_SAFE);
    domain *made = allocate(sizeof *made);
    *made = (domain){.fid = {{FI_CLASS_DOMAIN, context, &ops}, &calls, &memory},
                     .cxi = plays("cxi"),
                     .emulates_writes = plays("efa_emulated") || plays("efa_emulated_2_1"),
                     .lacks_p2p = plays("efa_no_p2p"),
                     .caches = plays("cached"),
                     .hmem = info->caps & FI_HMEM,
                     .optimized = true};
    card_hold();
    *result = &made->fid;
    return 0;
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context)
{
    static struct fi_ops ops = {.size = sizeof ops, .close = close_plainly};
    static struct fi_ops_fabric calls = {.size = sizeof calls,
                                         .domain = open_domain,
                                         .eq_open = open_event_queue,
                                         .trywait = try_wait};
    *fabric = allocate(sizeof **fabric);
    **fabric = (struct fid_fabric){{FI_CLASS_FABRIC, context, &ops}, &calls, attr->api_version};
    return 0;
}
