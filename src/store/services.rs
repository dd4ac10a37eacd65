//! Discovery: an instance is a key under `$services/` that lasts as long as its lease.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::Serialize;

use super::encode::{Encoded, to_json};
use super::json::Json;
use super::key::{Key, Name, SERVICES};
use super::list::Paging;
use super::ops::{Liveness, OpOutcome};
use super::record::Lease;
use super::{Code, Result, SKIP_EFFORT, Txn};

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Instance")]
pub struct InstanceJson<'a> {
    service: &'a str,
    instance: &'a str,
    meta: Encoded<'a>,
}

impl Txn<'_> {
    pub(super) fn register(
        &mut self,
        service: &Name,
        instance: Option<&Name>,
        meta: &Json,
        liveness: Liveness,
    ) -> Result<OpOutcome> {
        let instance = self.instance_or_caller(instance)?;
        let lease = match liveness {
            Liveness::Heartbeat { expire } => Lease {
                expiry: Some(self.now.after(expire)),
                ..Lease::default()
            },
            Liveness::Connection { grace } => {
                let no_connection =
                    || Code::BadRequest.because("expire is required without an MQTT connection");
                Lease {
                    ownership: Some(self.ownership(grace).ok_or_else(no_connection)?),
                    ..Lease::default()
                }
            }
        };
        let key = Key::instance(service, &instance);
        let value = to_json(&InstanceJson {
            service: service.as_str(),
            instance: instance.as_str(),
            meta: Encoded::new(meta.as_bytes()),
        });
        if self.store.entry(&key).value == Some(&value) {
            self.renew(&key, lease)?;
        } else {
            self.put(&key, &value, lease)?;
        }
        Ok(OpOutcome::Registered {
            service: service.clone(),
            instance,
        })
    }

    pub(super) fn deregister(
        &mut self,
        service: &Name,
        instance: Option<&Name>,
    ) -> Result<OpOutcome> {
        let instance = self.instance_or_caller(instance)?;
        self.delete(&Key::instance(service, &instance))
            .map(OpOutcome::Deleted)
    }

    /// Lists a page of instances. `paging.after` has the form `<service>/<instance>`.
    pub(super) fn list_instances(
        &mut self,
        service: Option<&Name>,
        paging: &Paging,
    ) -> Result<OpOutcome> {
        let after = paging
            .after
            .as_deref()
            .map(|after| after.split_once('/').unwrap_or((after, "")));
        let services = match service {
            Some(service) => BTreeSet::from([service.as_str()]),
            None => self.services(),
        };
        let ranges: Vec<_> = services
            .range(after.map_or("", |(service, _)| service)..)
            .map(|&service| {
                let prefix = prefix_of(service);
                let after = after
                    .filter(|after| after.0 == service)
                    .map(|(_, instance)| [&prefix, instance].concat());
                (prefix, after)
            })
            .collect();
        let effort = services.iter().map(|name| SKIP_EFFORT + name.len()).sum();
        self.store.count_effort(effort);
        let live = &self.store.table.live;
        let listed = self.page(
            ranges
                .iter()
                .flat_map(|(prefix, after)| live.under(prefix, after.as_deref())),
            paging.limit,
        );
        Ok(OpOutcome::Instances {
            page: self.charge_for(listed)?,
            revision: self.revision(),
        })
    }

    /// The services in name order, which is not topic order: `a-b/` sorts before `a/`.
    fn services(&self) -> BTreeSet<&str> {
        let mut services = BTreeSet::new();
        let mut after = None;
        while let Some(record) = self
            .store
            .table
            .live
            .under(SERVICES, after.as_deref())
            .next()
        {
            let service = record.topic().split('/').nth(1).unwrap_or_default();
            services.insert(service);
            // No name holds this non-character, so it sorts above every instance.
            after = Some(format!("{}{}", prefix_of(service), char::MAX));
        }
        services
    }

    fn instance_or_caller(&self, instance: Option<&Name>) -> Result<Name> {
        match (instance, self.caller.client_id) {
            (Some(instance), _) => Ok(instance.clone()),
            (None, Some(client_id)) => Name::new(client_id).map_err(|why| {
                Code::BadRequest.because(format!(
                    "instance is required, as the client id is no name: a name {why}"
                ))
            }),
            (None, None) => Err(Code::BadRequest.because("instance is required over HTTP")),
        }
    }
}

/// What the topics of a service's instances start with.
pub(super) fn prefix_of(service: &str) -> String {
    [SERVICES, service, "/"].concat()
}
