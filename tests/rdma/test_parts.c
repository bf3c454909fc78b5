/* What the rdma path decides without a card: pairs of ports, and nearness. */
#include "backends/rdma/topology.h"
#include "harness/node.h"

#include <arpa/inet.h>

static far_rdma_address port_at(const char *network, uint8_t ordinal, uint64_t fabric)
{
    far_rdma_address port = {"card:1", fabric, .ordinal = ordinal, .piece_bits = 31};
    check(inet_pton(AF_INET6, network, port.network) == 1);
    return port;
}

/* As "local>remote" for each pair, best first, with a bar before each further tier. */
static void check_pairs(far_rdma_end local, far_rdma_end remote, const char *expected)
{
    far_rdma_pair pairs[FAR_RDMA_MOST_PAIRS];
    size_t count = far_rdma_pair_ports(&local, &remote, pairs);
    const char *text = "";
    for (size_t i = 0; i < count; i++)
        text = test_text("%s%s%u>%u", text,
                         !i                                   ? ""
                         : pairs[i].tier == pairs[i - 1].tier ? " "
                                                              : " | ",
                         pairs[i].local, pairs[i].remote);
    assert_string_equal(text, expected);
}

static void roce_ports_pair_by_subnet(void)
{
    const far_rdma_address ours[] = {port_at("::ffff:10.0.1.1", 0, 1),
                                     port_at("::ffff:10.0.2.1", 1, 1)};
    const far_rdma_address theirs[] = {port_at("::ffff:10.0.2.9", 0, 1),
                                       port_at("::ffff:10.0.1.9", 1, 1), port_at("fe80::1", 2, 0)};
    check_pairs((far_rdma_end){ours, 2, 3}, (far_rdma_end){theirs, 3, 7}, "0>1 1>0 | 0>0 1>1");
    check_pairs((far_rdma_end){ours, 2, 3}, (far_rdma_end){theirs, 1, 1}, "1>0 0>0");
    check_pairs((far_rdma_end){ours, 1, 1}, (far_rdma_end){theirs, 2, 3}, "0>1 0>0");
    check_pairs((far_rdma_end){ours, 2, 3}, (far_rdma_end){theirs + 2, 1, 1}, "");
}

static void ports_of_one_subnet_pair_in_order(void)
{
    const far_rdma_address ours[] = {port_at("::ffff:10.0.0.2", 0, 1),
                                     port_at("::ffff:10.0.0.4", 1, 1)};
    const far_rdma_address theirs[] = {port_at("::ffff:10.0.0.5", 0, 1),
                                       port_at("::ffff:10.0.0.3", 1, 1)};
    check_pairs((far_rdma_end){ours, 2, 3}, (far_rdma_end){theirs, 2, 3}, "0>0 1>1 | 0>1 1>0");
}

static void a_port_that_is_down_does_not_shift_the_others(void)
{
    const far_rdma_address ours[] = {port_at("::", 0, 2), port_at("::", 1, 2), port_at("::", 2, 2)};
    check_pairs((far_rdma_end){ours, 3, 6}, (far_rdma_end){ours + 1, 2, 3},
                "1>0 2>1 | 0>0 1>1 2>0");
}

static void the_nearest_ports_come_first(void)
{
    const far_rdma_address ports[] = {port_at("::", 0, 2), port_at("::", 1, 2),
                                      port_at("::", 2, 2)};
    check_pairs((far_rdma_end){ports, 3, 1}, (far_rdma_end){ports, 3, 2}, "0>1 | 0>0 1>1 | 2>2");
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

static void a_damaged_address_is_refused(void)
{
    uint8_t bytes[FAR_RDMA_ADDRESS_BYTES];
    far_rdma_address sent = port_at("::ffff:10.0.0.1", 0, 1);
    far_rdma_address read = {0};
    far_writer writer = {.buffer = bytes, .capacity = sizeof bytes};
    far_rdma_address_write(&writer, &sent);
    check(!writer.failed && writer.used == sizeof bytes);
    for (size_t length = 0; length <= sizeof bytes; length++) {
        far_reader reader = {.at = bytes, .left = length};
        far_rdma_address_read(&reader, &read);
        check(reader.failed == (length < sizeof bytes));
    }
    assert_memory_equal(read.network, sent.network, sizeof sent.network);
    bytes[sizeof bytes - 1] = 'x';
    far_reader reader = {.at = bytes, .left = sizeof bytes};
    far_rdma_address_read(&reader, &read);
    check(reader.failed);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(roce_ports_pair_by_subnet),
        TEST(ports_of_one_subnet_pair_in_order),
        TEST(a_port_that_is_down_does_not_shift_the_others),
        TEST(the_nearest_ports_come_first),
        TEST(the_nearest_cards_share_a_switch_or_else_a_node),
        TEST(a_damaged_address_is_refused),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
