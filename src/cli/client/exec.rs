//! `caddis sub --exec`: runs a command for each message, and acknowledges only its successes.

use std::io::{self, Write};
use std::pin::pin;
use std::process::{Command, ExitStatus, Stdio};

use super::connection::{ClientConnection, ClientEvent, ReceivedMessage};
use super::{Error, Result, stop_signal};
use crate::mqtt::properties;

pub(super) struct Worker<'a> {
    pub script: &'a str,
    /// Whether the subscription is of a kind whose messages the broker gives an offset and a time.
    pub is_stamped: bool,
    pub count: u64,
}

impl Worker<'_> {
    /// A signal lets the command that is running finish.
    pub(super) async fn run(mut self, mut connection: ClientConnection) -> Result {
        let (mut stop, mut is_subscribed) = (pin!(stop_signal()?), false);
        while self.count > 0 || !is_subscribed {
            let event = tokio::select! {
                biased;
                () = &mut stop => break,
                event = connection.next() => event?,
            };
            match event {
                ClientEvent::Message(message) if self.count == 0 => {
                    connection.withhold_receipt(message.qos);
                    break;
                }
                ClientEvent::Message(message) => {
                    let (command, qos) = (self.command_for(&message), message.qos);
                    let work = move || feed(command, &message.payload);
                    let why = match connection.stay_alive_during(work).await {
                        Ok(status) if status.success() => {
                            (self.count, is_subscribed) = (self.count - 1, true);
                            continue;
                        }
                        Ok(status) => format!("the command failed ({status})"),
                        Err(error) => format!("cannot run the command ({error})"),
                    };
                    connection.withhold_receipt(qos);
                    connection.disconnect().await;
                    let topic = message.topic;
                    return Err(Error::Failed(format!(
                        "{why}, so the message on {topic} is not acknowledged"
                    )));
                }
                ClientEvent::Subscribed => is_subscribed = true,
                ClientEvent::Refused(_, why) => {
                    return Err(Error::Failed(format!(
                        "the broker refused the subscription: {why}"
                    )));
                }
                ClientEvent::Published | ClientEvent::Drained => {}
            }
        }
        connection.disconnect().await;
        Ok(())
    }

    /// Nothing that a publisher wrote is part of the command line.
    fn command_for(&self, message: &ReceivedMessage) -> Command {
        let property =
            |name| properties::user_property(&message.properties, name).filter(|_| self.is_stamped);
        let offset = property("replay-offset").and_then(|it| it.parse::<u64>().ok());
        let time = property("replay-time").and_then(|it| it.parse().ok());
        let mut command = Command::new("/bin/sh");
        command
            .args(["-c", self.script])
            .env("CADDIS_TOPIC", &message.topic)
            .env(
                "CADDIS_OFFSET",
                offset.map(|it| it.to_string()).unwrap_or_default(),
            )
            .env(
                "CADDIS_TIME",
                format!("{:.3}", time.unwrap_or_else(jiff::Timestamp::now)),
            );
        command
    }
}

fn feed(mut command: Command, payload: &[u8]) -> io::Result<ExitStatus> {
    let mut child = command.stdin(Stdio::piped()).spawn()?;
    let written = child.stdin.take().expect("it is piped").write_all(payload);
    let status = child.wait()?;
    match written {
        // A command need not read its input.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error),
        _ => Ok(status),
    }
}
