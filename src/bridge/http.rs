//! The HTTP target: one POST at a time, each with the next messages as `history/read` shows them.

use std::convert::Infallible;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::{AUTHORIZATION, HeaderValue};
use hyper::{HeaderMap, StatusCode, Uri};
use serde::Serialize;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};

use super::batch::{ANSWER_TIMEOUT, BatchSize};
use super::{BridgeLink, LinkFault, Parcel, PeerMemory, Target, Verdict};
use crate::api::{MessageJson, MessageWriter};
use crate::client::http::{HttpClient, HttpError};
use crate::client::tls::TlsPaths;
use crate::config::{BridgeConfig, Secret, SecretUrl};
use crate::log::Message;
use crate::store::{Encoded, to_json};

const MAX_MESSAGES: usize = 1000;
/// The next URL is tried once a server has hung up on this many single messages in a row. Fewer may be
/// one bad message and then the probe that follows it, which has to go to the same server.
const MAX_HANG_UPS: u32 = 3;

pub struct HttpTarget {
    config: Arc<BridgeConfig>,
    headers: HeaderMap,
    /// The index of the URL to try first. It stays on one for as long as that works.
    first_url: usize,
    hang_ups: u32,
    size: BatchSize,
}

impl HttpTarget {
    pub fn new(config: Arc<BridgeConfig>, headers: HeaderMap) -> Self {
        Self {
            config,
            headers,
            first_url: 0,
            hang_ups: 0,
            size: BatchSize::new(MAX_MESSAGES, ANSWER_TIMEOUT),
        }
    }

    /// The configured headers, with the login as Basic authentication unless they have their own.
    fn headers(&self) -> Result<HeaderMap, LinkFault> {
        let (user, password) = (
            &self.config.user,
            self.config.read_password().map_err(LinkFault::new)?,
        );
        let mut headers = self.headers.clone();
        if user.is_some() || password.is_some() {
            let login = [user.as_deref(), password.as_ref().map(Secret::expose)]
                .map(Option::unwrap_or_default);
            let value = format!("Basic {}", BASE64_STANDARD.encode(login.join(":")));
            let mut value = HeaderValue::try_from(value).expect("Base64 fits a header");
            value.set_sensitive(true);
            headers.entry(AUTHORIZATION).or_insert(value);
        }
        Ok(headers)
    }

    /// Ends a run in which a server has failed, so that the next one starts at the next URL.
    fn move_on(&mut self, fault: LinkFault) -> LinkFault {
        (self.first_url, self.hang_ups) = ((self.first_url + 1) % self.config.urls.len(), 0);
        fault
    }

    /// Finds a server that listens, so that the bridge does not say that it is connected while none does.
    async fn choose_url(&mut self) -> Result<SecretUrl, LinkFault> {
        let (urls, mut faults) = (&self.config.urls, Vec::new());
        for index in (self.first_url..urls.len()).chain(0..self.first_url) {
            let url = urls[index].expose();
            let address = format!(
                "{}:{}",
                url.host_str().unwrap_or_default(),
                url.port_or_known_default().unwrap_or_default()
            );
            match timeout(ANSWER_TIMEOUT, TcpStream::connect(address)).await {
                Ok(Ok(_)) => {
                    self.first_url = index;
                    return Ok(urls[index].clone());
                }
                Ok(Err(error)) => faults.push(format!("{}: {error}", urls[index])),
                Err(_) => faults.push(format!(
                    "{}: no answer within {ANSWER_TIMEOUT:?}",
                    urls[index]
                )),
            }
        }
        Err(LinkFault::new(faults.join("; ")))
    }
}

impl Target for HttpTarget {
    async fn run(&mut self, link: &mut BridgeLink) -> Result<Infallible, LinkFault> {
        let tls = TlsPaths::from(&self.config.tls)
            .load()
            .map_err(LinkFault::new)?;

        let (client, headers) = (HttpClient::new(tls, ANSWER_TIMEOUT), self.headers()?);
        let url = self.choose_url().await?;
        let uri: Uri = (url.expose().as_str().parse())
            .map_err(|why| LinkFault::new(format!("{url}: {why}")))?;
        link.connected(PeerMemory::Nothing).await?;
        loop {
            let parcel = link.next(self.size.len()).await;
            let (len, body) = (parcel.len(), body_of(link.name(), &parcel));
            let (deadline, sent_at) = (self.size.deadline(&[parcel]), Instant::now());
            let answer = client
                .post_json_for_status(&uri, &headers, body, deadline)
                .await;
            match &answer {
                Ok(status) if status.is_success() => self.size.accepted(len, sent_at.elapsed()),
                _ => self.size.failed(len),
            }
            let verdict = match answer {
                Ok(status) => judge(&url, status),
                Err(error @ HttpError::Failed(_)) => {
                    let fault = LinkFault::hung_up(format!("{url}: {error}"));
                    self.hang_ups += u32::from(len == 1);
                    return Err(if self.hang_ups < MAX_HANG_UPS {
                        fault
                    } else {
                        self.move_on(fault)
                    });
                }
                Err(error) => return Err(self.move_on(LinkFault::new(format!("{url}: {error}")))),
            };
            self.hang_ups = 0;
            match verdict {
                Verdict::Busy(why) if self.config.urls.len() > 1 => {
                    return Err(self.move_on(LinkFault::new(why)));
                }
                verdict => link.settle(len, verdict),
            }
        }
    }
}

#[derive(Serialize)]
struct WebhookBody<'a> {
    bridge: &'a str,
    messages: Vec<Encoded<'a, MessageJson<'a>>>,
}

fn body_of(bridge: &str, parcel: &Parcel) -> Vec<u8> {
    let mut writer = MessageWriter::default();
    let written = Vec::from_iter(parcel.iter().map(|it| {
        let message = Message {
            offset: it.offset.unwrap_or(0),
            topic: &*it.topic,
            qos: it.qos,
            properties: it.properties,
            payload: it.payload,
            ..Message::default()
        };
        writer.write(&message, it.time).to_vec()
    }));
    let messages = written.iter().map(|it| Encoded::new(it)).collect();
    to_json(&WebhookBody { bridge, messages })
}

/// The response's body is left out, since it may repeat a header.
fn judge(url: &SecretUrl, status: StatusCode) -> Verdict {
    let why = || format!("{url} answered {status}");
    match status.as_u16() {
        200..300 => Verdict::Accepted,
        300..400 => Verdict::Busy(why() + ", and a bridge follows no redirect"),
        400 | 413 | 422 => Verdict::Refused(why()),
        403 => Verdict::Forbidden(why()),
        _ => Verdict::Busy(why()),
    }
}
