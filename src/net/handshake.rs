//! Reading and authenticating CONNECT. The runtime handles all that follows, CONNACK included.

use std::io::{self, ErrorKind};
use std::pin::{Pin, pin};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::time::timeout;

use super::acceptor::{Accepted, AuthFailure, is_disconnect};
use super::limiter::Permit;
use super::order::AcceptPosition;
use super::stream::{ClientStream, disconnect};
use super::timeout::TimeLimit;
use crate::auth::{Credentials, Identity, LoginError};
use crate::broker::{Charge, SMALL_BYTES};
use crate::mqtt::{self, Connect, Reason, Violation, encode};
use crate::runtime::{NewConnection, Runtime, Transport};

/// The most bytes that are buffered before a login. A CONNECT with every field at its longest fits.
const MAX_CONNECT_SIZE: usize = 512 * 1024;

/// The size of the first read, which holds nearly every CONNECT.
const FIRST_READ: usize = 256;

/// How often the core is told that a login still waits.
const REMINDER: Duration = Duration::from_secs(1);

/// What is already known of a connection when its CONNECT is due.
pub(super) struct Handshake {
    /// Bytes that have been read already.
    pub input: Vec<u8>,
    /// Whether a web page opened the connection, from an origin that the listener does not allow.
    pub is_from_foreign_page: bool,
    pub time: TimeLimit,
    pub position: AcceptPosition,
}

pub(super) async fn run(
    accepted: Accepted,
    stream: ClientStream,
    permit: Permit,
    time: TimeLimit,
    position: AcceptPosition,
) {
    let handshake = Handshake {
        input: Vec::with_capacity(FIRST_READ),
        is_from_foreign_page: false,
        time,
        position,
    };
    resume(&accepted, stream, permit, handshake).await;
}

pub(super) async fn resume<S>(
    accepted: &Accepted,
    mut stream: S,
    permit: Permit,
    handshake: Handshake,
) where
    S: Transport + Send + 'static,
{
    let Handshake {
        mut input,
        is_from_foreign_page,
        mut time,
        mut position,
    } = handshake;
    let max_size = MAX_CONNECT_SIZE.min(accepted.context().limits.max_packet_size);
    let runtime = &accepted.context().runtime;
    let refuse = |cause: &str| accepted.log_refusal(None, None, cause);
    let outcome = {
        let reading = pin!(read_packet(runtime, &mut stream, &mut input, max_size));
        time.run(pin!(position.read(reading))).await
    };
    let _room = match outcome {
        Some(Ok(room)) => room,
        Some(Err(error)) if is_disconnect(&error) => return accepted.log_disconnect(&error),
        Some(Err(error)) => return refuse(&error.to_string()),
        None => return refuse("no CONNECT in time (limits.connect_timeout)"),
    };
    let Ok(Some(frame)) = mqtt::frame(&input, max_size) else {
        return refuse(match max_size {
            MAX_CONNECT_SIZE => "the CONNECT has a bad length, or is larger than 512 KiB",
            _ => "the CONNECT has a bad length, or is too large (limits.max_packet_size)",
        });
    };

    runtime.await_turn().await;
    let mut refusal = Vec::new();
    match Connect::decode(frame) {
        Ok(connect) => {
            position.name((connect.client_id, connect.user_name, connect.password));
            let mut rest = input[frame.len()..].to_vec();
            let login = pin!(authenticate(accepted, &connect, is_from_foreign_page));
            match await_login(accepted, &connect, login, &mut stream, &mut rest).await {
                Some(Ok(identity)) => {
                    if !connect.client_id.is_empty() {
                        position.wait_for_older().await;
                    }
                    let connection = NewConnection {
                        connect: &connect,
                        identity,
                        peer: accepted.address,
                        rest: &rest,
                    };
                    return runtime.connect(stream, connection, permit);
                }
                Some(Err(Violation { reason, cause })) => {
                    accepted.log_refusal(Some(connect.client_id), connect.user_name, cause);
                    accepted.note_refusal(&connect, Some(reason), cause);
                    encode::refuse_connect(&mut refusal, connect.peer(), reason, cause);
                }
                None => {
                    accepted.note_refusal(&connect, None, "the client left while its login waited");
                    return accepted.log_disconnect(&io::Error::from(ErrorKind::UnexpectedEof));
                }
            }
        }
        Err(error) => {
            refuse(error.violation.cause);
            if let Some(connect) = Connect::decode_start(frame) {
                let reason = error.answer_in.map(|_| error.violation.reason);
                accepted.note_refusal(&connect, reason, error.violation.cause);
            }
            error.encode(&mut refusal);
        }
    }
    drop(position);
    disconnect(stream, &refusal).await;
}

/// Keeps the client's will, session and keys from falling due while its login waits to be judged.
///
/// Returns `None` if the client has given up on a slow login or a stalled broker. Letting it in
/// then would only publish its will.
async fn await_login(
    accepted: &Accepted,
    connect: &Connect<'_>,
    mut login: Pin<&mut impl Future<Output = Result<Identity, Violation>>>,
    stream: &mut impl Transport,
    rest: &mut Vec<u8>,
) -> Option<Result<Identity, Violation>> {
    let runtime = &accepted.context().runtime;
    let (client_id, authenticator) = (connect.client_id, &accepted.context().authenticator);
    let user = || authenticator.claimed_user(credentials(connect));
    let mut outcome = login.as_mut().now_or_never();
    let has_waited = outcome.is_none();
    let mut was_kept_waiting = connect.will.is_some() && runtime.has_just_stalled();
    loop {
        match outcome {
            Some(Err(refusal))
                if matches!(
                    refusal.reason,
                    Reason::SERVER_BUSY | Reason::SERVER_UNAVAILABLE
                ) =>
            {
                break;
            }
            Some(Err(_)) if has_waited => {
                runtime.lock().core.forfeit_allowance(client_id);
                return outcome;
            }
            Some(Err(_)) => return outcome,
            Some(Ok(_)) | None if was_kept_waiting && has_given_up(stream, rest) => {
                outcome = None;
                break;
            }
            Some(Ok(_)) => return outcome,
            None => {
                let user = user();
                runtime.lock().core.await_login(client_id, user.as_deref());
                outcome = timeout(REMINDER, login.as_mut()).await.ok();
                was_kept_waiting |= outcome.is_none();
            }
        }
    }
    let user = user();
    runtime.lock().core.await_retry(client_id, user.as_deref());
    outcome
}

/// Whether the client has closed with nothing after its CONNECT. What it did send goes in `rest`.
fn has_given_up(stream: &mut impl Transport, rest: &mut Vec<u8>) -> bool {
    rest.is_empty() && matches!(stream.read_buf(rest).now_or_never(), Some(Ok(0) | Err(_)))
}

/// Reads until `input` starts with a whole packet, or with a header that rules one out. Returns the
/// room that a large one has taken in `limits.max_buffered`.
async fn read_packet(
    runtime: &Runtime,
    stream: &mut (impl AsyncRead + Unpin),
    input: &mut Vec<u8>,
    max_size: usize,
) -> io::Result<Option<Charge>> {
    let mut room = None;
    loop {
        let mistake = match input[..] {
            [0x16, 0x03, ..] => Some("the client speaks TLS, and this listener does not"),
            [] | [0x10..=0x1F, ..] => None,
            [b'G', b'E', b'T', ..] => {
                Some("the client speaks HTTP; WebSocket needs an http listener")
            }
            _ => Some("the first packet is not CONNECT"),
        };
        if let Some(mistake) = mistake {
            return Err(io::Error::new(ErrorKind::InvalidData, mistake));
        }
        if !matches!(mqtt::frame(input, max_size), Ok(None)) {
            return Ok(room);
        }
        if let Some(len) =
            mqtt::announced_len(input).filter(|&len| len > SMALL_BYTES && room.is_none())
        {
            room = Some(runtime.reserve(|it| it.reserve_for_connect(len)).await);
            input.reserve_exact(len - input.len());
        }
        if stream.read_buf(input).await? == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
    }
}

fn credentials<'a>(connect: &Connect<'a>) -> Credentials<'a> {
    Credentials {
        user: connect.user_name.unwrap_or_default(),
        password: connect.password.unwrap_or_default(),
        client_id: connect.client_id,
    }
}

async fn authenticate(
    accepted: &Accepted,
    connect: &Connect<'_>,
    is_from_foreign_page: bool,
) -> Result<Identity, Violation> {
    if let Some(limit) = accepted.over_limit {
        return Err(Violation::new(Reason::QUOTA_EXCEEDED, limit));
    }
    if connect.authentication_method.is_some() {
        let cause = "no authentication method is supported; use a password or a certificate";
        return Err(Violation::new(Reason::BAD_AUTHENTICATION_METHOD, cause));
    }
    let presented = credentials(connect);
    let identity = accepted.identify(presented).await.map_err(|failure| {
        let reason = match failure {
            AuthFailure::Login(LoginError::NameRequired) => Reason::NOT_AUTHORIZED,
            AuthFailure::Login(LoginError::WrongPassword | LoginError::BadToken(_)) => {
                Reason::BAD_USER_NAME_OR_PASSWORD
            }
            AuthFailure::Login(LoginError::Unavailable(_)) => Reason::SERVER_UNAVAILABLE,
            AuthFailure::Busy => Reason::SERVER_BUSY,
        };
        Violation::new(reason, failure.as_str())
    })?;
    // A browser lends any page its place on the network and its certificate, but not a password.
    let has_proved_password = match identity {
        Identity::Password(_) | Identity::Stored(_) => true,
        Identity::External(_) => !presented.password.is_empty(),
        Identity::Open | Identity::Anonymous | Identity::Certificate(_) => false,
    };
    if is_from_foreign_page && !has_proved_password {
        let cause = "a page that is not in allowed_origins needs a password";
        return Err(Violation::new(Reason::NOT_AUTHORIZED, cause));
    }
    Ok(identity)
}
