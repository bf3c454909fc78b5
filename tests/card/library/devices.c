/* Listing, opening and querying devices, and their asynchronous events. */
#include "library.h"

#include <endian.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/mman.h>
#include <time.h>

/* ibv_get_device_list(3): a device outlives its list only if it is open. */
typedef struct listed_device {
    struct ibv_device device;
    int card;
    __be64 guid;
    _Atomic int references;
} listed_device;

int device_call(struct ibv_context *context, command *message, const int *descriptors)
{
    open_device *device = device_of(context);
    message->card = device->card;
    pthread_mutex_lock(&device->commands);
    int error = fabric_call(context->cmd_fd, message, descriptors);
    pthread_mutex_unlock(&device->commands);
    block_for(message->delay);
    return error ? errno = error : 0;
}

int device_destroy(struct ibv_context *context, uint32_t handle)
{
    return device_call(context, &(command){.verb = DESTROY, .handle = handle}, NULL);
}

static int device_view(struct ibv_context *context, card_view *view)
{
    command message = {.verb = QUERY_CARD};
    int error = device_call(context, &message, NULL);
    *view = message.view;
    return error;
}

void device_signal(struct ibv_context *context, verb what, uint32_t handle)
{
    (void)fabric_send(context->cmd_fd, &(command){.verb = what, .handle = handle}, NULL);
}

void block_for(uint64_t duration)
{
    struct timespec left = {(time_t)(duration / NANOSECONDS), (long)(duration % NANOSECONDS)};
    while (duration && nanosleep(&left, &left) != 0)
        continue;
}

/* ---- The list ------------------------------------------------------------------------------ */

const char *ibv_get_sysfs_path(void)
{
    const char *path = getenv("SYSFS_PATH");
    return path ? path : "/sys";
}

int ibv_read_sysfs_file(const char *folder, const char *file, char *text, size_t size)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, file);
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return -1;
    ssize_t length = read(descriptor, text, size - 1);
    close(descriptor);
    if (length > 0 && text[length - 1] == '\n')
        length--;
    if (length >= 0)
        text[length] = '\0';
    return (int)length;
}

static struct ibv_device *list_device(int card, const card_view *view)
{
    listed_device *listed = calloc(1, sizeof *listed);
    if (!listed)
        return NULL;
    *listed = (listed_device){{.node_type = IBV_NODE_CA, .transport_type = IBV_TRANSPORT_IB},
                              card,
                              view->device.node_guid,
                              1};
    struct ibv_device *device = &listed->device;
    snprintf(device->name, sizeof device->name, "%s", view->facts.name);
    snprintf(device->dev_name, sizeof device->dev_name, "uverbs%d", card % CARD_PER_HOST);
    snprintf(device->dev_path, sizeof device->dev_path, "%s/class/infiniband_verbs/uverbs%d",
             ibv_get_sysfs_path(), card % CARD_PER_HOST);
    snprintf(device->ibdev_path, sizeof device->ibdev_path, "%s/class/infiniband/%s",
             ibv_get_sysfs_path(), view->facts.name);
    return device;
}

static void release_device(struct ibv_device *device)
{
    if (--((listed_device *)device)->references == 0)
        free(device);
}

struct ibv_device **ibv_get_device_list(int *num_devices)
{
    const char *host = getenv(HOST_VARIABLE);
    struct ibv_device **list = calloc(CARD_PER_HOST + 1, sizeof(struct ibv_device *));
    int socket = list ? fabric_connect() : -1;
    if (socket < 0)
        return refuse(list, errno);
    int count = 0;
    for (; count < CARD_PER_HOST; count++) {
        int card = CARD(host ? (int)strtol(host, NULL, 10) : 0, count);
        command message = {.verb = QUERY_CARD, .card = card};
        if (fabric_call(socket, &message, NULL) != 0)
            break;
        list[count] = list_device(card, &message.view);
        if (!list[count])
            break;
    }
    close(socket);
    if (num_devices)
        *num_devices = count;
    return list;
}

void ibv_free_device_list(struct ibv_device **list)
{
    for (struct ibv_device **each = list; *each; each++)
        release_device(*each);
    free(list);
}

const char *ibv_get_device_name(struct ibv_device *device)
{
    return device->name;
}

int ibv_get_device_index(struct ibv_device *device)
{
    return ((listed_device *)device)->card % CARD_PER_HOST;
}

__be64 ibv_get_device_guid(struct ibv_device *device)
{
    return ((listed_device *)device)->guid;
}

/* From Linux 5.12 on, a fork copies pinned pages at once: ibv_is_fork_initialized(3). */
enum ibv_fork_status ibv_is_fork_initialized(void)
{
    return IBV_FORK_UNNEEDED;
}

int ibv_fork_init(void)
{
    return 0;
}

/* ---- Queries ------------------------------------------------------------------------------- */

static int view_port(struct ibv_context *context, uint32_t port, card_view *view)
{
    int error = device_view(context, view);
    return error || port == 1 ? error : (errno = EINVAL);
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device_attr)
{
    card_view view;
    int error = device_view(context, &view);
    *device_attr = view.device;
    return error;
}

static int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr,
                      size_t size)
{
    card_view view;
    int error = view_port(context, port, &view);
    if (!error)
        memcpy(attr, &view.port, least(size, sizeof view.port));
    return error;
}

/* The exported call fills the structure only as far as it went in the first release. */
int ibv_query_port(struct ibv_context *context, uint8_t port_num,
                   struct _compat_ibv_port_attr *port_attr)
{
    return query_port(context, port_num, (struct ibv_port_attr *)port_attr,
                      offsetof(struct ibv_port_attr, port_cap_flags2));
}

/* ibv_query_gid_ex(3): an empty entry within the table gives ENODATA. */
int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port_num, uint32_t gid_index,
                      struct ibv_gid_entry *entry, uint32_t flags, size_t entry_size)
{
    card_view view;
    int error = view_port(context, port_num, &view);
    if (error || flags || gid_index >= GIDS || entry_size < sizeof *entry)
        return error ? error : EINVAL;
    *entry = view.gids[gid_index];
    return entry->port_num ? 0 : ENODATA;
}

/* ibv_query_gid_table(3): it fails if the entries do not all fit. */
ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries,
                             size_t max_entries, uint32_t flags, size_t entry_size)
{
    card_view view;
    size_t count = 0;
    int error = device_view(context, &view);
    if (error || flags || entry_size != sizeof *entries)
        return error ? -error : -EINVAL;
    for (size_t i = 0; i < GIDS; i++) {
        if (view.gids[i].port_num && count == max_entries)
            return -EINVAL;
        if (view.gids[i].port_num)
            entries[count++] = view.gids[i];
    }
    return (ssize_t)count;
}

/* libibverbs/verbs.c: the older calls give zeros for an empty entry. */
int ibv_query_gid(struct ibv_context *context, uint8_t port_num, int index, union ibv_gid *gid)
{
    struct ibv_gid_entry entry = {0};
    int error = ibv_query_gid_ex(context, port_num, (uint32_t)index, &entry, 0);
    *gid = entry.gid;
    return error && error != ENODATA ? -1 : 0;
}

int ibv_query_gid_type(struct ibv_context *context, uint8_t port, unsigned index, int *type)
{
    struct ibv_gid_entry entry = {0};
    int error = ibv_query_gid_ex(context, port, index, &entry, 0);
    *type = entry.gid_type == IBV_GID_TYPE_ROCE_V2;
    return error && error != ENODATA ? -1 : 0;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port_num, int index, __be16 *pkey)
{
    card_view view;
    if (view_port(context, port_num, &view) || index < 0 || index >= view.port.pkey_tbl_len)
        return -1;
    *pkey = htobe16(view.pkeys[index]);
    return 0;
}

int ibv_get_pkey_index(struct ibv_context *context, uint8_t port_num, __be16 pkey)
{
    __be16 found;
    for (int index = 0; ibv_query_pkey(context, port_num, index, &found) == 0; index++)
        if (found == pkey)
            return index;
    return -1;
}

/* ---- Opening ------------------------------------------------------------------------------- */

/* The fabric reaches this process's memory through a descriptor, which needs no right to trace it
 * and can never come to mean another process. */
static int attach(open_device *device)
{
    struct ibv_context *context = &device->verbs.context;
    int events[2] = {-1, -1};
    int arena = memfd_create("stand-in-card", MFD_CLOEXEC);
    int memory = arena < 0 ? -1 : open("/proc/self/mem", O_RDWR | O_CLOEXEC);
    if (memory >= 0 && ftruncate(arena, ARENA_BYTES) == 0 && pipe2(events, O_CLOEXEC) == 0)
        device->arena = mmap(NULL, ARENA_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, arena, 0);
    if (device->arena != MAP_FAILED)
        context->cmd_fd = fabric_connect();
    context->async_fd = events[0];
    int given[] = {arena, memory, events[1], -1};
    int error =
        context->cmd_fd < 0 ? errno : device_call(context, &(command){.verb = OPEN_DEVICE}, given);
    for (size_t i = 0; i < COUNT(given); i++)
        if (given[i] >= 0)
            close(given[i]);
    return error ? error : device_view(context, &device->view);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    open_device *opened = malloc(sizeof *opened);
    if (!opened)
        return NULL;
    *opened = (open_device){.verbs = {.query_port = query_port, .sz = sizeof opened->verbs},
                            .card = ((listed_device *)device)->card,
                            .arena = MAP_FAILED,
                            .commands = PTHREAD_MUTEX_INITIALIZER,
                            .events = PTHREAD_MUTEX_INITIALIZER,
                            .acknowledged = PTHREAD_COND_INITIALIZER};
    struct ibv_context *context = &opened->verbs.context;
    *context = (struct ibv_context){.device = device,
                                    .ops = {.poll_cq = poll_cq,
                                            .req_notify_cq = req_notify_cq,
                                            .post_send = post_send,
                                            .post_recv = post_recv,
                                            .alloc_mw = alloc_mw,
                                            .bind_mw = bind_mw,
                                            .dealloc_mw = dealloc_mw},
                                    .cmd_fd = -1,
                                    .num_comp_vectors = 4,
                                    .abi_compat = __VERBS_ABI_IS_EXTENDED};
    ((listed_device *)device)->references++;
    int error = attach(opened);
    if (!error)
        return context;
    ibv_close_device(context);
    return refuse(NULL, error);
}

/* The fabric frees what is left once the last copy of the descriptor is closed, as the kernel does.
 * It has done so by the time that it answers a new connection. */
int ibv_close_device(struct ibv_context *context)
{
    open_device *device = device_of(context);
    if (context->cmd_fd >= 0)
        close(context->cmd_fd);
    (void)fabric_call_once(&(command){.verb = QUERY_CARD});
    if (context->async_fd >= 0)
        close(context->async_fd);
    if (device->arena != MAP_FAILED)
        munmap(device->arena, ARENA_BYTES);
    release_device(context->device);
    free(device);
    return 0;
}

/* ---- Events -------------------------------------------------------------------------------- */

void source_add(struct ibv_context *context, source *added, uint32_t handle, void *queue)
{
    open_device *device = device_of(context);
    *added = (source){.handle = handle, .queue = queue};
    pthread_mutex_lock(&device->events);
    LIST_INSERT_HEAD(&device->sources, added, link);
    pthread_mutex_unlock(&device->events);
}

/* ibv_get_async_event(3), ibv_get_cq_event(3): destroying a queue waits until each event that was
 * taken for it has been acknowledged. */
void source_remove(struct ibv_context *context, source *removed)
{
    open_device *device = device_of(context);
    pthread_mutex_lock(&device->events);
    LIST_REMOVE(removed, link);
    while (removed->unacknowledged)
        pthread_cond_wait(&device->acknowledged, &device->events);
    pthread_mutex_unlock(&device->events);
}

void *source_take_event(struct ibv_context *context, uint32_t handle)
{
    open_device *device = device_of(context);
    pthread_mutex_lock(&device->events);
    source *found = LIST_FIRST(&device->sources);
    while (found && found->handle != handle)
        found = LIST_NEXT(found, link);
    if (found)
        found->unacknowledged++;
    pthread_mutex_unlock(&device->events);
    return found ? found->queue : NULL;
}

void source_acknowledge(struct ibv_context *context, source *named, unsigned count)
{
    open_device *device = device_of(context);
    pthread_mutex_lock(&device->events);
    named->unacknowledged -= count;
    pthread_cond_broadcast(&device->acknowledged);
    pthread_mutex_unlock(&device->events);
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    async_record record;
    while (read(context->async_fd, &record, sizeof record) == sizeof record) {
        void *queue = record.handle ? source_take_event(context, record.handle) : NULL;
        *event = (struct ibv_async_event){.event_type = record.type};
        if (!record.handle)
            event->element.port_num = 1;
        else if (record.type == IBV_EVENT_CQ_ERR)
            event->element.cq = queue;
        else
            event->element.qp = queue;
        if (queue || !record.handle)
            return 0;
    }
    return -1;
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
    enum ibv_event_type type = event->event_type;
    if (type == IBV_EVENT_CQ_ERR)
        ibv_ack_cq_events(event->element.cq, 1);
    else if (type >= IBV_EVENT_QP_FATAL && type <= IBV_EVENT_COMM_EST)
        source_acknowledge(event->element.qp->context, &((user_qp *)event->element.qp)->source, 1);
}
