/* Metadata blobs, and the table of peers that they fill. */
#include "fixture.h"

#include "util/crypto.h"

#include <string.h>

static far_peer_info describe(far_peer *peer)
{
    far_peer_info info = FAR_INIT(info);
    check_ok(far_peer_describe(peer, &info));
    return info;
}

static void a_peer_shows_the_owners_regions_oldest_first(void)
{
    node *user = node_start(NULL, "user", NULL);
    buffer *plain = fixture_buffer("owner", 8192);
    buffer *mapped = buffer_create(plain->owner, &mapped_medium, 8192);
    far_region *regions[] = {plain->region, buffer_register(mapped, 100, 50, FAR_REGION_READ_ONLY),
                             buffer_register(plain, 1, 1, FAR_REGION_NO_REMOTE_READ)};
    far_peer *peer = node_meet(user, plain->owner);
    check(strcmp(describe(peer).name, "owner") == 0 && describe(peer).regions == 3);
    check(describe(peer).incarnation == node_describe(plain->owner).incarnation);

    far_region_info seen[4] = {FAR_INIT(seen[0])};
    size_t count;
    check_ok(far_peer_regions(peer, seen, 2, &count));
    check(count == 3 && seen[2].key == 0);
    check_ok(far_peer_regions(peer, seen, FAR_COUNT(seen), &count));
    for (size_t i = 0; i < FAR_COUNT(regions); i++) {
        far_region_info own = FAR_INIT(own);
        check_ok(far_region_describe(regions[i], &own));
        check(seen[i].address == own.address && seen[i].length == own.length);
        check(seen[i].key == own.key && seen[i].flags == own.flags && seen[i].mapped == (i == 1));
    }
    check(node_describe(plain->owner).sessions == 0); /* nothing has connected */
}

static far_status list_block(node *user, far_peer *peer, const buffer *memory, uint64_t offset)
{
    far_block block = buffer_block(memory, offset, 10);
    far_list *list = NULL;
    FAR_TRY(far_list_create(user->agent, peer, FAR_KIND_MEMORY, &block, 1, &list));
    return far_list_release(list);
}

static void a_forgotten_peer_keeps_its_session_and_its_lists(void)
{
    buffer *local = fixture_buffer("user", 4096);
    buffer *remote = fixture_buffer("owner", 4096);
    far_peer *peer = node_meet(local->owner, remote->owner);
    far_list *ours = fixture_list(local->owner, NULL, local, 0, 8, 10);
    far_list *theirs = fixture_list(local->owner, peer, remote, 0, 8, 10);
    check_ok(node_notify(local->owner, peer, "", 0));

    check_ok(far_peer_forget(peer));
    check_status(list_block(local->owner, peer, remote, 0), FAR_ERR_RANGE);
    check(node_describe(remote->owner).sessions == 1);
    far_transfer *transfer;
    check_ok(far_transfer_make(FAR_READ, ours, NULL, theirs, NULL, 10, NULL, &transfer));
    check_ok(fixture_finish(transfer));

    check(node_meet(local->owner, remote->owner) == peer);
    check_ok(list_block(local->owner, peer, remote, 0));
    check_status(far_peer_forget(node_meet(local->owner, local->owner)), FAR_ERR_INVALID);
}

static void partial_blobs_add_up(void)
{
    node *user = node_start(NULL, "user", NULL);
    node *owner = node_start(NULL, "owner", NULL);
    buffer *memory = buffer_create(owner, &host_medium, 300);
    far_region **regions = buffer_register_many(memory, 100, 100, 3);
    far_peer *peer = node_load(user, node_metadata(owner, regions, 0));
    check(describe(peer).regions == 0);
    check_ok(node_notify(user, peer, "", 0));

    check(node_load(user, node_metadata(owner, regions + 2, 1)) == peer);
    check_status(list_block(user, peer, memory, 0), FAR_ERR_RANGE);
    for (int again = 0; again < 2; again++)
        check(node_load(user, node_metadata(owner, regions, 1)) == peer);
    check(describe(peer).regions == 2 && node_describe(user).peers == 1);
    check_ok(list_block(user, peer, memory, 0));
    check_ok(list_block(user, peer, memory, 200));
    check_status(list_block(user, peer, memory, 100), FAR_ERR_RANGE);
}

static void blobs_may_arrive_out_of_order(void)
{
    buffer *local = fixture_buffer("user", 4096);
    buffer *remote = fixture_buffer("owner", 4096);
    buffer *extra = buffer_create(remote->owner, &host_medium, 4096);
    blob older = node_metadata(remote->owner, NULL, 0);
    buffer_close(remote);
    buffer_open(remote, 0);
    buffer_open(extra, 0);
    far_peer *peer = node_meet(local->owner, remote->owner);
    check(node_load(local->owner, older) == peer);

    buffer *const sides[] = {remote, extra};
    for (size_t i = 0; i < FAR_COUNT(sides); i++) {
        plan *moves = plan_create(FAR_READ, local, peer, sides[i], 10);
        plan_scatter(moves, 1, 100);
        plan_verify(moves, NULL);
    }
}

static void a_peer_does_not_hoard_deregistered_regions(void)
{
    node *user = node_start(NULL, "user", NULL);
    buffer *memory = fixture_buffer("owner", 4096);
    for (int round = 0; round < 100; round++) {
        buffer_close(memory);
        buffer_open(memory, 0);
        check(describe(node_load(user, node_metadata(memory->owner, &memory->region, 1))).regions ==
              1);
    }
    buffer_close(memory);
    check(describe(node_meet(user, memory->owner)).regions == 0);
}

static void check_damaged(node *user, const void *bytes, size_t length)
{
    far_peer *peer = NULL;
    void *exact = memcpy(test_memory(length, 1), bytes, length); /* so that an overrun is seen */
    check_error(far_peer_add(user->agent, exact, length, &peer), FAR_ERR_METADATA, "metadata");
    check(!peer && node_describe(user).peers == 0);
}

static void any_damage_to_a_blob_is_refused(void)
{
    node *user = node_start(NULL, "user", NULL);
    blob good = node_metadata(fixture_buffer("owner", 4096)->owner, NULL, 0);
    uint8_t *bad = memcpy(test_memory(good.length + 1, 1), good.bytes, good.length);
    for (size_t length = 0; length <= good.length + 1; length++)
        if (length != good.length)
            check_damaged(user, bad, length);
    for (size_t bit = 0; bit < 8 * good.length; bit++) {
        bad[bit / 8] ^= (uint8_t)(1U << bit % 8);
        check_damaged(user, bad, good.length);
        bad[bit / 8] = good.bytes[bit / 8];
    }
    test_random_bytes(bad, good.length);
    check_damaged(user, bad, good.length);
    check_ok(node_notify(user, node_load(user, good), "", 0));
}

static void seal(uint8_t *bytes, size_t length)
{
    length -= FAR_CHECKSUM_BYTES;
    check_ok(far_checksum(bytes, length, bytes + length));
}

static void a_blob_of_another_version_says_so(void)
{
    node *user = node_start(NULL, "user", NULL);
    blob other = node_metadata(node_start(NULL, "owner", NULL), NULL, 0);
    for (uint8_t version = 1; version <= 3; version += 2) {
        other.bytes[sizeof "farcopy"] = version;
        seal(other.bytes, other.length);
        far_peer *peer;
        check_error(far_peer_add(user->agent, other.bytes, other.length, &peer), FAR_ERR_VERSION,
                    test_text("has version %u", version));
    }
}

/* Nothing is sent: a changed address could be anybody's. */
static void a_right_checksum_does_not_excuse_the_fields(void)
{
    node *user = node_start(NULL, "user", NULL);
    buffer *memory = fixture_buffer("owner", 4096);
    buffer_register_many(memory, 100, 100, 3);
    blob good = node_metadata(memory->owner, NULL, 0);
    uint8_t *bad = test_memory(good.length, 1);
    unsigned refused = 0;
    for (unsigned round = test_rounds(6000); round > 0; round--) {
        memcpy(bad, good.bytes, good.length);
        for (uint64_t changes = test_between(1, 3); changes > 0; changes--)
            bad[test_between(0, good.length - 1)] = (uint8_t)(test_magnitude(1, 511) - 1);
        seal(bad, good.length);
        far_peer *peer;
        far_status status = far_peer_add(user->agent, bad, good.length, &peer);
        check(status == FAR_OK || status == FAR_ERR_METADATA || status == FAR_ERR_VERSION);
        refused += status != FAR_OK;
        if (status == FAR_OK) {
            (void)list_block(user, peer, memory, 0);
            check_ok(far_peer_remove(peer));
        }
    }
    check(refused > 0 && node_describe(user).peers == 0);
}

static void an_agents_own_blob_means_itself(void)
{
    buffer *one = fixture_buffer("alone", 4096);
    buffer *other = buffer_create(one->owner, &host_medium, 4096);
    far_peer *self = node_meet(one->owner, one->owner);
    buffer_open(other, 0);
    plan *moves = plan_create(FAR_WRITE, one, self, other, 10);
    plan_scatter(moves, 1, 100);
    plan_verify(moves, NULL);
    check_ok(far_peer_remove(self));
    moves->peer = NULL;
    plan_verify(moves, NULL);
}

static void peers_that_share_a_name_are_found_newest_first(void)
{
    node *user = node_start(NULL, "user", NULL);
    far_peer *peers[3];
    far_peer *found;
    for (size_t i = 0; i < FAR_COUNT(peers); i++)
        peers[i] = node_meet(user, node_start(NULL, "twin", NULL));
    static const size_t removed_then_found[][2] = {{1, 2}, {2, 0}};
    for (size_t i = 0; i < FAR_COUNT(removed_then_found); i++) {
        check_ok(far_peer_remove(peers[removed_then_found[i][0]]));
        check_ok(far_peer_find(user->agent, "twin", &found));
        check(found == peers[removed_then_found[i][1]]);
    }
    check_ok(far_peer_remove(peers[0]));
    check_error(far_peer_find(user->agent, "twin", &found), FAR_ERR_NOT_FOUND, "twin");
}

static void handles_of_another_agent_are_refused(void)
{
    buffer *ours = fixture_buffer("ours", 4096);
    buffer *theirs = fixture_buffer("theirs", 4096);
    far_peer *their_peer = node_meet(theirs->owner, ours->owner);
    void *bytes;
    size_t length;
    check_error(far_agent_metadata(ours->owner->agent, &theirs->region, 1, &bytes, &length),
                FAR_ERR_INVALID, "region 0");
    check_status(far_agent_metadata(ours->owner->agent, NULL, 1, &bytes, &length), FAR_ERR_INVALID);
    check_error(list_block(ours->owner, their_peer, ours, 0), FAR_ERR_INVALID, "another agent");
    check_error(node_notify(ours->owner, their_peer, "", 0), FAR_ERR_INVALID, "another agent");
}

static void one_agent_talks_with_a_hundred(void)
{
    enum { PEERS = TEST_TSAN ? 30 : 100 };
    buffer *hub = fixture_buffer("hub", 4096);
    blob address = node_metadata(hub->owner, NULL, 0);
    for (int i = 0; i < PEERS; i++) {
        buffer *spoke = fixture_buffer(test_text("spoke %d", i), 4096);
        plan *in = plan_create(FAR_WRITE, spoke, node_load(spoke->owner, address), hub, 4);
        plan *out = plan_create(FAR_WRITE, hub, node_meet(hub->owner, spoke->owner), spoke, 4);
        plan_scatter(in, 1, 500);
        plan_scatter(out, 1, 500);
        plan_verify(in, &(far_transfer_options){.notification = ""});
        plan_verify(out, NULL);
    }
    far_agent_info info = node_describe(hub->owner);
    check(info.peers == PEERS && info.sessions == PEERS && info.notifications_received == PEERS);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(a_peer_shows_the_owners_regions_oldest_first),
        TEST(a_forgotten_peer_keeps_its_session_and_its_lists),
        TEST(partial_blobs_add_up),
        TEST(blobs_may_arrive_out_of_order),
        TEST(a_peer_does_not_hoard_deregistered_regions),
        TEST(any_damage_to_a_blob_is_refused),
        TEST(a_blob_of_another_version_says_so),
        TEST(a_right_checksum_does_not_excuse_the_fields),
        TEST(an_agents_own_blob_means_itself),
        TEST(peers_that_share_a_name_are_found_newest_first),
        TEST(handles_of_another_agent_are_refused),
        TEST(one_agent_talks_with_a_hundred),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
