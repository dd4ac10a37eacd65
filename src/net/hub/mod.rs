//! The core behind its lock, with its threads.

use std::net::SocketAddr;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncWrite};

use crate::auth::{Identity, Policy};
use crate::config::Config;
use crate::mqtt::Connect;

#[derive(Clone)]
pub struct Hub;

pub struct Arrival<'a> {
    pub connect: &'a Connect<'a>,
    pub identity: Identity,
    pub peer: SocketAddr,
    pub rest: &'a [u8],
}

impl Hub {
    pub fn open(_: &Config, _: Arc<Policy>) -> std::io::Result<Self> {
        Ok(Self)
    }

    pub fn start_timers(&self) {}

    pub fn serve<S>(&self, _: S, _: Arrival<'_>, _: impl Send + 'static)
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
    }

    pub fn set_policy(&self, _: Arc<Policy>) {}

    pub fn is_healthy(&self) -> bool {
        true
    }

    pub async fn failed(&self) -> String {
        std::future::pending().await
    }

    pub async fn shutdown(&self) -> Result<(), String> {
        Ok(())
    }
}
