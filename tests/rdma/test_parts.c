/* What the rdma path decides without a card: pairs of ports, nearness, and control messages. */
#include "backends/rdma/control.h"
#include "backends/rdma/topology.h"
#include "harness/node.h"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

static far_rdma_address port_at(const char *gid, bool ethernet)
{
    far_rdma_address port = {.mtu = 3, .reads = 16, .ethernet = ethernet, .name = "card:1"};
    check(inet_pton(AF_INET6, gid, port.gid) == 1);
    return port;
}

/* As "local>remote" for each pair, best first. */
static void check_pairs(const far_rdma_address *local, size_t local_count,
                        const far_rdma_address *remote, size_t remote_count, const char *expected)
{
    far_rdma_port_pair pairs[FAR_RDMA_PORTS];
    size_t count = far_rdma_pair_ports(local, local_count, remote, remote_count, pairs);
    const char *text = "";
    for (size_t i = 0; i < count; i++)
        text = test_text("%s%s%u>%u", text, i ? " " : "", pairs[i].local, pairs[i].remote);
    assert_string_equal(text, expected);
}

static void roce_ports_pair_by_subnet(void)
{
    const far_rdma_address ours[] = {port_at("::ffff:10.0.1.1", true),
                                     port_at("::ffff:10.0.2.1", true)};
    const far_rdma_address theirs[] = {port_at("::ffff:10.0.2.9", true),
                                       port_at("::ffff:10.0.1.9", true), port_at("fe80::1", true)};
    check_pairs(ours, 2, theirs, 3, "0>1 1>0");
    check_pairs(ours, 2, theirs, 1, "1>0 0>0");
    check_pairs(ours, 1, theirs, 2, "0>1 0>0");
    check_pairs(ours, 2, theirs + 2, 1, "");
}

static void infiniband_ports_pair_in_order_within_a_fabric(void)
{
    const far_rdma_address ours[] = {port_at("fe80::11", false), port_at("fe80::22", false)};
    const far_rdma_address theirs[] = {port_at("fe80::23", false), port_at("fe80::10", false),
                                       port_at("fe80:0:0:1::11", false), port_at("fe80::11", true)};
    check_pairs(ours, 2, theirs, 4, "0>0 1>1");
    check_pairs(ours, 2, theirs + 2, 2, "");
}

static void the_nearest_cards_share_a_switch_or_else_a_node(void)
{
    static const far_rdma_location cards[] = {
        {0, "/sys/devices/pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:00.0/0000:13:00.0"},
        {0, "/sys/devices/pci0000:10/0000:10:02.0/0000:21:00.0/0000:22:00.0/0000:23:00.0"},
        {1, "/sys/devices/pci0000:80/0000:80:01.0/0000:81:00.0"},
        {1, "/sys/devices/pci0000:90/0000:90:01.0/0000:91:00.0"},
    };
    static const struct {
        far_rdma_location memory;
        uint32_t nearest;
    } cases[] = {
        {{0, "/sys/devices/pci0000:10/0000:10:02.0/0000:21:00.0/0000:22:04.0/0000:24:00.0"}, 0x2},
        {{0, "/sys/devices/pci0000:10/0000:10:03.0/0000:31:00.0"}, 0x3},
        {{1, "/sys/devices/pci0000:88/0000:88:01.0/0000:89:00.0"}, 0xc},
        {{0, ""}, 0x3},
        {{2, ""}, 0xf},
        {{-1, ""}, 0xf},
    };
    for (size_t i = 0; i < FAR_COUNT(cases); i++)
        assert_int_equal(far_rdma_nearest(cards, FAR_COUNT(cards), &cases[i].memory),
                         cases[i].nearest);
}

static void the_option_names_devices_and_ports_exactly(void)
{
    const char *list = "mlx5_1, mlx5_10:2,mlx5_1:1";
    uint64_t all;
    check(far_rdma_items_naming(list, "mlx5_1", 1, &all) == 5 && all == 7);
    check(far_rdma_items_naming(list, "mlx5_1", 2, &all) == 1);
    check(far_rdma_items_naming(list, "mlx5_10", 2, &all) == 2);
    check(far_rdma_items_naming(list, "mlx5_10", 1, &all) == 0);
    check(far_rdma_items_naming(list, "mlx5_", 1, &all) == 0);

    far_agent *agent;
    far_agent_options options = {.size = sizeof options, .rdma_gid_index = "256"};
    check_error(far_agent_create(NULL, &options, &agent), FAR_ERR_INVALID, "rdma_gid_index");
}

static void a_damaged_address_is_refused(void)
{
    uint8_t bytes[FAR_RDMA_ADDRESS_BYTES];
    far_rdma_address sent = port_at("::ffff:10.0.0.1", true);
    far_rdma_address read = {0};
    far_writer writer = {.buffer = bytes, .capacity = sizeof bytes};
    far_rdma_address_write(&writer, &sent);
    check(!writer.failed && writer.used == sizeof bytes);
    for (size_t length = 0; length <= sizeof bytes; length++) {
        far_reader reader = {.at = bytes, .left = length};
        far_rdma_address_read(&reader, &read);
        check(reader.failed == (length < sizeof bytes));
    }
    assert_memory_equal(read.gid, sent.gid, sizeof sent.gid);
    bytes[sizeof bytes - 1] = 'x';
    far_reader reader = {.at = bytes, .left = sizeof bytes};
    far_rdma_address_read(&reader, &read);
    check(reader.failed);
}

static void control_messages_are_taken_whole_and_checked(void)
{
    int ends[2];
    check(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) == 0);
    far_rdma_control control = {.channel.descriptor = ends[0]};
    uint8_t bytes[67] = {FAR_RDMA_NOTIFY, [4] = 3, [8] = 9, [56] = 7, [64] = 'a', 'b', 'c'};
    far_rdma_message message;
    for (size_t i = 0; i < sizeof bytes; i++) {
        check_status(far_rdma_control_receive(&control, &message), FAR_PENDING);
        check(write(ends[1], &bytes[i], 1) == 1);
    }
    check_ok(far_rdma_control_receive(&control, &message));
    check(message.kind == FAR_RDMA_NOTIFY && message.id == 9 && message.words[5] == 7);
    check(message.tail_length == 3 && memcmp(message.tail, "abc", 3) == 0);

    bytes[7] = 8; /* a tail of 128 MiB */
    check(write(ends[1], bytes, sizeof bytes) == sizeof bytes);
    check_error(far_rdma_control_receive(&control, &message), FAR_ERR_PROTOCOL, "length");
    far_free(control.in.bytes);
    check(close(ends[0]) == 0 && close(ends[1]) == 0);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(roce_ports_pair_by_subnet),
        TEST(infiniband_ports_pair_in_order_within_a_fabric),
        TEST(the_nearest_cards_share_a_switch_or_else_a_node),
        TEST(the_option_names_devices_and_ports_exactly),
        TEST(a_damaged_address_is_refused),
        TEST(control_messages_are_taken_whole_and_checked),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
