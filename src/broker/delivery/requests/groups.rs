//! `group/list`.

use std::ops::Bound;

use super::counts::{CountingRead, PendingCounter};
use crate::api::{GroupJson, GroupList, Reply};
use crate::broker::delivery::Delivery;
use crate::broker::state::{View, group_of, inner_of};
use crate::store::{ListPage, Paging, to_json};

impl Delivery {
    pub(super) fn list_groups(&self, view: &View<'_>, paging: &Paging) -> CountingRead {
        let start = match &paging.after {
            None => Bound::Unbounded,
            Some(after) if after.contains('/') => Bound::Excluded(format!("$share/{after}")),
            // A name alone passes over all its filters, since `0` follows `/`.
            Some(group) => Bound::Included(format!("$share/{group}0")),
        };
        let range = (start.as_ref().map(String::as_str), Bound::Unbounded);
        let keys = view.groups().range::<str, _>(range).map(|(_, &key)| key);
        // One more than the limit tells the page that there are more.
        let keys = keys
            .filter(|&key| view.is_founded(key))
            .take(paging.limit + 1);
        let consumers = Vec::from_iter(keys.enumerate());
        let groups = Vec::from_iter(consumers.iter().map(|&(_, key)| {
            let group = &view.consumers()[key];
            (group.name.clone(), group.members.len(), group.settings())
        }));
        let (names, limit) = (groups.iter().map(|it| it.0.clone()).collect(), paging.limit);
        let mut counter = PendingCounter::new(view, names);
        self.add_consumers(view, &mut counter, &consumers[..consumers.len().min(limit)]);
        counter.for_reply(move |pending| {
            let mut page = ListPage::new(limit);
            for ((name, members, settings), pending) in groups.iter().zip(pending) {
                let item = to_json(&GroupJson {
                    group: group_of(name),
                    filter: inner_of(name),
                    members: *members,
                    owed: *pending,
                    order_by: settings.order_by,
                    max_deliveries: settings.max_deliveries,
                });
                if !page.push(&item) {
                    break;
                }
            }
            Reply::success(&GroupList {
                groups: page.items(),
                more: page.has_more(),
            })
        })
    }
}
