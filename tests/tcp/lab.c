#include "tcp/lab.h"

#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define INSIDE "FARCOPY_TEST_LAB"

/* Uses an ioctl, since the cases that open no lab must not need `ip`. */
static void raise_loopback(void)
{
    struct ifreq request = {.ifr_name = "lo", .ifr_flags = IFF_UP};
    int control = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    check(control >= 0 && ioctl(control, SIOCSIFFLAGS, &request) == 0 && close(control) == 0);
}

int lab_main(int argc, char **argv, const test_case *cases, size_t count)
{
    static const char *const as_root[] = {"unshare", "--net", NULL};
    static const char *const as_user[] = {"unshare", "--net", "--map-root-user", NULL};
    if (getenv(INSIDE) && !process_is_peer(argc, argv))
        raise_loopback();
    if (process_is_peer(argc, argv) || getenv(INSIDE))
        return test_main(argc, argv, cases, count);
    const char *const *launcher = process_can_launch(as_root) ? as_root : as_user;
    if (!process_can_launch(launcher))
        return test_main(argc, argv, cases, count);

    const char **words = calloc((size_t)argc + FAR_COUNT(as_user), sizeof *words);
    char *path;
    if (!words || asprintf(&path, "%s:/usr/sbin:/sbin", getenv("PATH")) < 0 ||
        setenv("PATH", path, 1) != 0 || setenv(INSIDE, "1", 1) != 0)
        abort();
    size_t used = 0;
    for (; launcher[used]; used++)
        words[used] = launcher[used];
    memcpy(words + used, argv, (size_t)argc * sizeof *argv);
    execvp(words[0], (char *const *)words);
    abort();
}

static far_status run_here(void *command)
{
    /* NOLINTNEXTLINE(cert-env33-c): the test's own text */
    return system(command) == 0 ? FAR_OK : FAR_ERR_SYSTEM;
}

void lab_run(process *host, const char *format, ...)
{
    char command[1024];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(command, sizeof command, format, arguments);
    va_end(arguments);
    check_that(process_call(host, run_here, command, sizeof command) == FAR_OK, "`%s` failed",
               command);
}

static void remove_links(void *argument)
{
    const lab *self = argument;
    char command[64];
    for (unsigned link = 0; link < self->links; link++) {
        (void)snprintf(command, sizeof command, "ip link del near%u 2>/dev/null", link);
        (void)run_here(command); /* a delayed one has gone by itself */
    }
}

lab *lab_open(void)
{
    static const char *const launcher[] = {"unshare", "--net", NULL};
    static char trial[] = "ip link add trial type veth peer other && "
                          "tc qdisc add dev trial root tbf rate 1mbit burst 4kb latency 1ms && "
                          "ip link del trial";
    static bool tried;
    if (!getenv(INSIDE))
        skip_because("network namespaces cannot be made here");
    if (!tried && run_here(trial) != FAR_OK)
        skip_because("ip and tc cannot make a shaped veth pair here");
    tried = true;
    test_setenv("FARCOPY_INTERFACES", NULL); /* all that are here are the lab's own */
    lab *self = test_memory(1, sizeof *self);
    self->far = process_start(launcher);
    lab_run(self->far, "ip link set lo up");
    test_defer(remove_links, self);
    return self;
}

process *lab_start_far(const lab *self)
{
    const char *space = test_text("--net=/proc/%d/ns/net", process_id(self->far));
    return process_start((const char *const[]){"nsenter", space, NULL});
}

static void address(lab *self, unsigned link)
{
    lab_run(NULL, "ip addr add 10.77.%u.1/24 dev near%u && ip link set near%u up", link, link,
            link);
    lab_run(self->far, "ip addr add 10.77.%u.2/24 dev far%u && ip link set far%u up", link, link,
            link);
}

void lab_link(lab *self, unsigned megabits)
{
    unsigned link = self->links++;
    lab_run(NULL, "ip link add near%u type veth peer far%u netns %d", link, link,
            process_id(self->far));
    if (megabits)
        lab_shape(self, link, megabits);
    address(self, link);
}

/* The burst is 1 MB at 2 Gbit/s, and as long a time at other rates, if that holds a large packet.
 */
void lab_shape(lab *self, unsigned link, unsigned megabits)
{
    unsigned burst = (unsigned)far_max(megabits / 2, 96);
    lab_run(NULL, "tc qdisc replace dev near%u root tbf rate %umbit burst %ukb latency 20ms", link,
            megabits, burst);
    lab_run(self->far, "tc qdisc replace dev far%u root tbf rate %umbit burst %ukb latency 20ms",
            link, megabits, burst);
}

void lab_cut(lab *self, unsigned link, bool cut)
{
    (void)self;
    lab_run(NULL, "ip link set near%u %s", link, cut ? "down" : "up");
}

/* Frames for a hardware address that nobody has are dropped by the card that gets them. */
void lab_blackhole(lab *self, unsigned link, bool swallows)
{
    const char *verb = swallows ? "replace" : "del";
    const char *rest = swallows ? "lladdr 02:00:00:00:00:01 nud permanent" : "";
    lab_run(NULL, "ip neigh %s 10.77.%u.2 dev near%u %s", verb, link, link, rest);
    lab_run(self->far, "ip neigh %s 10.77.%u.1 dev far%u %s", verb, link, link, rest);
}

/* ---- Delay: two tunnels, and a thread that carries packets between them late ---------------- */

enum { MTU = 9000, PACKETS = 2048 };

struct packet {
    uint64_t due;
    int to;
    size_t length;
    uint8_t bytes[MTU];
};

struct delay_line {
    int ends[2];
    _Atomic uint64_t delay;
    _Atomic size_t largest;
    pthread_t thread;
    atomic_bool stopping;
    struct packet packets[PACKETS]; /* a ring */
};

static void *carry(void *argument)
{
    struct delay_line *line = argument;
    uint64_t taken = 0;
    uint64_t given = 0;
    while (!atomic_load(&line->stopping)) {
        short events = taken - given < PACKETS ? POLLIN : 0;
        (void)poll((struct pollfd[]){{line->ends[0], events, 0}, {line->ends[1], events, 0}}, 2, 1);
        for (int end = 0; end < 2; end++) {
            for (; taken - given < PACKETS; taken++) {
                struct packet *packet = &line->packets[taken % PACKETS];
                ssize_t length = read(line->ends[end], packet->bytes, MTU);
                if (length <= 0)
                    break;
                packet->due = far_now() + line->delay;
                packet->to = line->ends[!end];
                packet->length = (size_t)length;
            }
        }
        for (; given < taken && line->packets[given % PACKETS].due <= far_now(); given++) {
            const struct packet *packet = &line->packets[given % PACKETS];
            if (packet->length <= line->largest)
                (void)!write(packet->to, packet->bytes, packet->length); /* a link may lose it */
        }
    }
    return NULL;
}

static void stop_carrying(void *argument)
{
    struct delay_line *line = argument;
    atomic_store(&line->stopping, true);
    pthread_join(line->thread, NULL);
    close(line->ends[0]);
    close(line->ends[1]);
}

static int open_tunnel(const char *end, unsigned link)
{
    struct ifreq request = {.ifr_flags = IFF_TUN | IFF_NO_PI};
    (void)snprintf(request.ifr_name, sizeof request.ifr_name, "%s%u", end, link);
    int tunnel = open("/dev/net/tun", O_RDWR | O_NONBLOCK | O_CLOEXEC);
    if (tunnel < 0 || ioctl(tunnel, TUNSETIFF, &request) != 0)
        skip_because("a delayed link needs /dev/net/tun");
    lab_run(NULL, "ip link set %s mtu %d txqueuelen %d", request.ifr_name, MTU, PACKETS);
    return tunnel;
}

void lab_delayed_link(lab *self, uint64_t each_way)
{
    unsigned link = self->links++;
    struct delay_line *line = test_memory(1, sizeof *line);
    line->ends[0] = open_tunnel("near", link);
    line->ends[1] = open_tunnel("far", link);
    line->delay = each_way;
    line->largest = MTU;
    check(link < FAR_COUNT(self->lines));
    self->lines[link] = line;
    check(pthread_create(&line->thread, NULL, carry, line) == 0);
    test_defer(stop_carrying, line);
    lab_run(NULL, "ip link set far%u netns %d", link, process_id(self->far));
    address(self, link);
}

void lab_set_delay(lab *self, unsigned link, uint64_t each_way)
{
    self->lines[link]->delay = each_way;
}

void lab_set_largest_packet(lab *self, unsigned link, size_t bytes)
{
    self->lines[link]->largest = bytes;
}
