//! The fields of `service/*`.

use super::Action;
use super::fields::{Fields, invalid};
use crate::store::{Json, Liveness, MAX_KEY_LEN, Op, Result, Watch};

pub(super) fn register(fields: &mut Fields<'_>) -> Result<Action> {
    Ok(Action::Store(Op::Register {
        service: fields.need("service", Fields::name)?,
        instance: fields.name("instance")?,
        meta: fields.json("meta")?.unwrap_or(Json::NULL),
        liveness: match (fields.lifetime("expire")?, fields.grace()?) {
            (None, grace) => Liveness::Connection {
                grace: grace.unwrap_or(0),
            },
            (Some(expire), None) => Liveness::Heartbeat { expire },
            (Some(_), Some(_)) => {
                return Err(invalid("grace", "is for a registration without expire"));
            }
        },
    }))
}

pub(super) fn deregister(fields: &mut Fields<'_>) -> Result<Action> {
    Ok(Action::Store(Op::Deregister {
        service: fields.need("service", Fields::name)?,
        instance: fields.name("instance")?,
    }))
}

pub(super) fn list(fields: &mut Fields<'_>) -> Result<Action> {
    let service = fields.name("service")?;
    let watch = fields
        .counter("waitRevision")?
        .map(|since| Watch::instances(service.as_ref(), since));
    let paging = fields.paging(2 * MAX_KEY_LEN + 1)?;
    if paging
        .after
        .as_ref()
        .is_some_and(|after| !after.contains('/'))
    {
        return Err(invalid("after", "must be <service>/<instance>"));
    }
    fields.after_wait(watch, Op::ListInstances { service, paging })
}
