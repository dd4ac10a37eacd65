//! `cluster/status`, which only `Order` can answer.

use super::Requester;
use crate::api::{ClusterOverview, NodeOverview, Reply};
use crate::broker::delivery::Delivery;
use crate::broker::notice::{ClusterStatus, NodeStatus, Proposal};
use crate::broker::state::{Reveals, View};

impl Delivery {
    pub(super) fn ask_for_status(&mut self, view: &View<'_>, requester: Requester) {
        match self.requests.pending.check_room_for_read(&requester) {
            Ok(()) => {
                let request = self.requests.pending.add_read(requester);
                self.proposals.push_back(Proposal::Status(request));
            }
            Err(error) => self.reply(view, requester, error.into(), Reveals::Nothing),
        }
    }

    pub(in crate::broker::delivery) fn answer_status(
        &mut self,
        view: &View<'_>,
        request: u64,
        status: &ClusterStatus,
    ) {
        let reply = Reply::success(&ClusterOverview {
            sequence: status.sequence,
            features: status.features.names(),
            nodes: status.nodes.iter().map(overview_of).collect(),
        });
        self.answer_read(view, request, reply);
    }
}

fn overview_of(node: &NodeStatus) -> NodeOverview<'_> {
    NodeOverview {
        node: &node.name,
        is_self: node.is_self,
        version: node.version.as_deref(),
        features: node.features.names(),
        lag: node.lag,
        silence: node.silent_ms as f64 / 1000.0,
        connections: node.clients,
        settings_agree: node.settings_agree,
        state_agrees: node.state_agrees,
    }
}
