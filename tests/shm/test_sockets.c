/* The runtime directory, and what an agent does with junk or a caller that lacks its secret. */
#include "harness/census.h"
#include "harness/plan.h"

#include "util/crypto.h"

#include <farcopy/backend/handshake.h>
#include <farcopy/backend/link.h>
#include <farcopy/backend/loop.h>
#include <farcopy/backend/parse.h>

#include <glob.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define HOST_PATHS "paths=mapped,cma,ring log=error"

static buffer *open_buffer(const char *name, const char *folder)
{
    node *owner = node_start(NULL, name, test_text(HOST_PATHS " runtime_dir=%s", folder));
    buffer *memory = buffer_create(owner, &mapped_medium, 64 * FAR_KIB);
    buffer_open(memory, 0);
    return memory;
}

static const char *fresh_folder(void)
{
    static unsigned count;
    return test_text("%s/%u", test_directory(), count++);
}

static plan *plan_between(buffer *local, far_peer *peer, buffer *remote)
{
    plan *moves = plan_create(FAR_READ, local, peer, remote, 20);
    plan_scatter(moves, 1, 2000);
    return moves;
}

static void check_serves(buffer *owned, const char *folder)
{
    buffer *local = open_buffer("friend", folder);
    plan_verify(plan_between(local, node_meet(local->owner, owned->owner), owned), NULL);
    node_destroy(local->owner);
}

static void the_directory_is_private_and_is_left_empty(void)
{
    const char *folder = fresh_folder();
    buffer *owned = open_buffer("owner", folder);
    struct stat status;
    check(stat(folder, &status) == 0 && (status.st_mode & 077) == 0);
    check_serves(owned, folder);
    check(census_entries(folder) == 1);
    node_destroy(owned->owner);
    check(census_entries(folder) == 0);
}

static void a_directory_that_cannot_be_made_is_named(void)
{
    far_agent_options options = {sizeof options, .runtime_dir = "/dev/null/farcopy"};
    far_agent *agent;
    check_error(far_agent_create(NULL, &options, &agent), FAR_ERR_SYSTEM, "FARCOPY_RUNTIME_DIR");
}

/* From another network namespace, so that the directory is the only way in. */
static void a_directory_too_long_for_a_socket_address_works(void)
{
    const char *folder = test_text("%s/%0200d", test_directory(), 0);
    buffer *owned = open_buffer("owner", folder);
    node *inside =
        node_start(process_start_contained(), "inside", test_text("runtime_dir=%s", folder));
    check_ok(node_notify(inside, node_meet(inside, owned->owner), "", 0));
}

static void a_wrong_secret_opens_nothing(void)
{
    const char *folder = fresh_folder();
    buffer *owned = open_buffer("owner", folder);
    buffer *local = open_buffer("stranger", folder);
    blob forged = node_metadata(owned->owner, NULL, 0);
    uint8_t *secret = memmem(forged.bytes, forged.length,
                             far_agent_identity(owned->owner->agent)->secret, FAR_SECRET_BYTES);
    check(secret);
    secret[FAR_SECRET_BYTES - 1] ^= 1;
    size_t sealed = forged.length - FAR_CHECKSUM_BYTES;
    check_ok(far_checksum(forged.bytes, sealed, forged.bytes + sealed));

    far_peer *peer = node_load(local->owner, forged);
    check_status(plan_run(plan_between(local, peer, owned), NULL).status, FAR_ERR_AUTH);
    check_status(node_notify(local->owner, peer, "", 0), FAR_ERR_AUTH);
    buffer_check(local);
    far_agent_info info = node_describe(owned->owner);
    check(info.sessions == 0 && info.notifications_received == 0);
    check_serves(owned, folder);
}

static void a_peer_of_another_version_is_named(void)
{
    const char *folder = fresh_folder();
    buffer *owned = open_buffer("owner", folder);
    buffer *local = open_buffer("newer", folder);
    blob older = node_metadata(owned->owner, NULL, 0);
    char host[40];
    check(far_read_text("/proc/sys/kernel/random/boot_id", host, sizeof host));
    uint8_t *found = memmem(older.bytes, older.length, host, strlen(host) - 1);
    check(found);
    found[-2]--; /* the address begins with its version, and then names the host */
    size_t sealed = older.length - FAR_CHECKSUM_BYTES;
    check_ok(far_checksum(older.bytes, sealed, older.bytes + sealed));
    check_error(node_notify(local->owner, node_load(local->owner, older), "", 0), FAR_ERR_VERSION,
                "same-host protocol");
}

/* Connects to the one agent of this case's own folder. */
static int call(const char *folder)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    glob_t found;
    check(glob(test_text("%s/*", folder), 0, NULL, &found) == 0 && found.gl_pathc == 1);
    snprintf(address.sun_path, sizeof address.sun_path, "%s", found.gl_pathv[0]);
    globfree(&found);
    int made = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    check(made >= 0 && connect(made, (struct sockaddr *)&address, sizeof address) == 0);
    return made;
}

static void junk_is_hung_up_on(void)
{
    const char *folder = fresh_folder();
    buffer *owned = open_buffer("owner", folder);
    unsigned descriptors = census_descriptors(getpid());
    for (unsigned round = test_rounds(200); round > 0; round--) {
        uint8_t junk[2000];
        int caller = call(folder);
        test_random_bytes(junk, sizeof junk);
        /* Half of the callers begin as the handshake does, and then send junk for a proof. */
        static const uint8_t choice[FAR_CHOICE_BYTES] = {'f', 'a', 'r', 'C', FAR_WIRE_VERSION};
        if (round % 2)
            check(send(caller, choice, sizeof choice, MSG_NOSIGNAL) > 0);
        size_t length = test_magnitude(round % 2 ? FAR_HELLO_BYTES : sizeof choice, sizeof junk);
        check(send(caller, junk, length, MSG_NOSIGNAL) > 0);
        struct pollfd watch = {caller, POLLRDHUP, 0};
        check(poll(&watch, 1, (int)(PATIENCE / FAR_MILLISECOND)) == 1);
        close(caller);
    }
    check_soon(census_descriptors(getpid()) <= descriptors);
    check(node_describe(owned->owner).sessions == 0);
    check_serves(owned, folder);
}

static void silent_callers_keep_nobody_out(void)
{
    enum { CALLERS = 300 };
    const char *folder = fresh_folder();
    buffer *owned = open_buffer("owner", folder);
    int callers[CALLERS];
    for (size_t i = 0; i < CALLERS; i++)
        callers[i] = call(folder);
    check_serves(owned, folder);
    for (size_t i = 0; i < CALLERS; i++)
        close(callers[i]);
}

/* Sends junk on the one connection that this process has accepted. */
static void send_junk(void *result)
{
    bool *sent = result;
    for (int descriptor = 3; descriptor < 256 && !*sent; descriptor++) {
        struct sockaddr_un own = {0};
        socklen_t length = sizeof own;
        *sent = getsockname(descriptor, (struct sockaddr *)&own, &length) == 0 &&
                own.sun_family == AF_UNIX && length > sizeof own.sun_family &&
                send(descriptor, "junk", 4, MSG_NOSIGNAL) == 4;
    }
}

/* The loop owns the agent's descriptors. */
static far_status send_junk_from_loop(void *agent)
{
    bool sent = false;
    far_loop_call(far_agent_loop(*(far_agent **)agent), send_junk, &sent);
    check(sent);
    return FAR_OK;
}

static atomic_bool loop_held;

static void hold_loop(far_task *task)
{
    (void)task;
    loop_held = true;
    check_soon(!loop_held);
}

/* The owner has not hung up, so it may yet serve the write. */
static void a_write_on_a_connection_that_its_caller_drops_has_an_unknown_outcome(void)
{
    static far_task task = {.run = hold_loop};
    const char *folder = fresh_folder();
    buffer *local = open_buffer("caller", folder);
    node *owner =
        node_start(process_start(NULL), "owner", test_text(HOST_PATHS " runtime_dir=%s", folder));
    buffer *remote = buffer_create(owner, &host_medium, 64 * FAR_KIB);
    buffer_open(remote, 0);
    plan *moves = plan_create(FAR_WRITE, local, node_meet(local->owner, owner), remote, 1);
    plan_add(moves, 0, 0, 100);
    plan_verify(moves, NULL);

    far_loop_defer(far_agent_loop(local->owner->agent), &task, 0);
    check_soon(loop_held);
    check_ok(process_call(owner->home, send_junk_from_loop, &owner->agent, sizeof(far_agent *)));
    process_stop(owner->home);
    job *moving = job_start(moves, NULL);
    loop_held = false;
    check_status(job_wait(moving, PATIENCE), FAR_ERR_UNKNOWN_OUTCOME);

    process_resume(owner->home);
    buffer_fill(local);
    plan_verify(moves, NULL);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(the_directory_is_private_and_is_left_empty),
        TEST(a_directory_that_cannot_be_made_is_named),
        TEST(a_directory_too_long_for_a_socket_address_works),
        TEST(a_wrong_secret_opens_nothing),
        TEST(a_peer_of_another_version_is_named),
        TEST(junk_is_hung_up_on),
        TEST(silent_callers_keep_nobody_out),
        TEST(a_write_on_a_connection_that_its_caller_drops_has_an_unknown_outcome),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
