use super::*;

const CALL: Failure = Failure::Of(Service::Calls);

/// A node on virtual time, in milliseconds. A server's name is the first letter of its addresses.
struct Node {
    choice: ServerChoice,
    addresses: Vec<String>,
    server: String,
    start: Instant,
}

impl Node {
    /// It has been on its first server for a minute at time 0.
    fn new(addresses: &[&str], first: usize) -> Self {
        let mut node = Self {
            choice: ServerChoice::starting_at(first),
            addresses: addresses.iter().map(|it| it.to_string()).collect(),
            server: String::new(),
            start: Instant::now(),
        };
        node.connect(0);
        node.start += Duration::from_secs(60);
        node
    }

    fn at(&self, ms: u64) -> Instant {
        self.start + Duration::from_millis(ms)
    }

    fn connect(&mut self, ms: u64) {
        let index = self.choice.pick(&self.addresses, self.at(ms)).unwrap();
        self.server = self.addresses[index][..1].to_owned();
    }

    /// Returns whether it has left its server.
    fn fail(&mut self, failure: Failure, ms: u64) -> bool {
        let leaves = self.choice.note_failure(&self.server, failure, self.at(ms));
        if leaves {
            self.connect(ms);
        }
        leaves
    }

    /// When it is first served after `a` is cut off at time 0, if the others serve from `elected` on.
    /// From `noticed` on it calls four times a second, and a call that gets no answer fails 2 s later.
    fn served_at(mut self, is_leader: bool, noticed: u64, elected: u64) -> u64 {
        let mut timeouts = Vec::new();
        for ms in (noticed..60_000).step_by(250) {
            if timeouts.contains(&ms) {
                self.fail(CALL, ms);
            }
            let silences = [Duration::from_millis(ms); 2].into_iter();
            match &*self.server {
                "a" if is_leader && has_quorum(silences) => {
                    self.choice.note_success(Service::Calls)
                }
                "a" if is_leader && ms < 10_000 => _ = self.fail(Failure::Minority, ms),
                "b" | "c" if ms >= elected => return ms,
                _ => timeouts.push(ms + 2_000),
            }
        }
        u64::MAX
    }
}

/// Nodes that start at each place of lists in which servers have one address, or two.
fn every_node() -> impl Iterator<Item = Node> {
    let lists: [&[&str]; 3] = [
        &["a", "b", "c"],
        &["a", "a2", "b", "b2", "c", "c2"],
        &["b", "c", "a", "a2", "c2", "b2"],
    ];
    (lists.into_iter()).flat_map(|list| (0..list.len()).map(move |first| Node::new(list, first)))
}

/// An idle node notices by its next heartbeat, which is up to 2 s away, and has 1 s to be acknowledged.
const NOTICED: [u64; 4] = [750, 1_500, 2_250, 3_000];

#[test]
fn a_follower_that_is_cut_off_is_left_within_10_s() {
    for noticed in NOTICED {
        for node in every_node() {
            let served_at = node.served_at(false, noticed, 0);
            assert!(served_at < 10_000, "{noticed}: {served_at}");
        }
    }
}

#[test]
fn a_leader_that_is_cut_off_costs_no_more_than_the_election() {
    for noticed in NOTICED {
        for elected in (4_000..=9_000).step_by(250) {
            for node in every_node() {
                let served_at = node.served_at(true, noticed, elected);
                assert!(served_at <= elected + 500, "{elected}: {served_at}");
            }
        }
    }
}

#[test]
fn a_server_that_describes_the_stream_and_takes_no_entries_is_left_for_each_other_in_turn() {
    let mut node = Node::new(&["a", "b", "c"], 0);
    let moves = (0..20).filter_map(|second| {
        node.choice.note_success(Service::Calls);
        let has_left = node.fail(Failure::Of(Service::Appends), second * 1000);
        has_left.then(|| format!("{second}:{}", node.server))
    });
    assert_eq!(Vec::from_iter(moves), ["3:b", "9:c", "15:a"]);
    node.choice.note_success(Service::Appends);
    assert!(!node.fail(Failure::Of(Service::Appends), 60_000));
}

#[test]
fn a_node_goes_round_once_if_every_server_has_a_leader_with_no_quorum() {
    let mut node = Node::new(&["a", "b", "c"], 0);
    let moves = (0..6_000).step_by(250);
    let moves = moves.filter(|&ms| node.fail(Failure::Minority, ms));
    assert_eq!(Vec::from_iter(moves), [0, 250, 500]);
}

#[test]
fn lost_entries_are_believed_of_the_second_server_and_not_of_a_second_address() {
    let mut node = Node::new(&["a", "a2", "b", "c"], 0);
    for (ms, server, leaves) in [(0, "a", true), (250, "a", true), (500, "b", false)] {
        assert_eq!(node.server, server);
        assert_eq!(node.choice.note_doubt(server, node.at(ms)), leaves);
        if leaves {
            node.connect(ms);
        }
    }
    assert!(!node.choice.note_doubt("b", node.at(10_000)));
    assert!(node.choice.note_doubt("b", node.at(70_000)));
}

#[test]
fn a_quorum_is_most_of_the_group_with_its_leader() {
    let has = |seconds: &[u64]| has_quorum(seconds.iter().map(|&it| Duration::from_secs(it)));
    assert!(has(&[]) && has(&[2, 60]) && has(&[0, 0, 9, 9]));
    assert!(!has(&[3]) && !has(&[3, 3]) && !has(&[0, 9, 9, 9]));
}
