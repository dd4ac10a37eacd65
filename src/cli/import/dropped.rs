//! What to say of the directives that have no counterpart.

const BRIDGE_DIRECTIVES: &str = "connection address addresses topic bridge_* remote_* local_* \
    cleansession clientid username password idle_timeout keepalive_interval notification* \
    restart_timeout round_robin start_type threshold try_private";

/// Names, which may end in `*`, and the reason that they share. The first to match counts.
const REASONS: &[(&str, &str)] = &[
    (
        "cleansession local_cleansession bridge_session_expiry_interval",
        "a bridge keeps what it has yet to send or fetch through any outage",
    ),
    (
        "start_type idle_timeout threshold restart_timeout round_robin",
        "a bridge always keeps connected, trying its addresses in order and backing off",
    ),
    (
        "notification*",
        "a bridge's state is in $SYS/broker/connection/NAME/state, on this broker only",
    ),
    (
        "local_*",
        "a bridge is part of the broker, and does not log in to it",
    ),
    (
        "bridge_insecure",
        "the peer's certificate must name the host in the address, or the bridge does not connect",
    ),
    (
        "bridge_capath bridge_tls_use_os_certs",
        "a bridge trusts bridge_cafile if there is one, and otherwise the system's CAs",
    ),
    (
        "bridge_certfile bridge_keyfile bridge_alpn",
        "with no CA, Mosquitto does not use TLS for this bridge",
    ),
    (BRIDGE_DIRECTIVES, "Caddis's bridges have no such setting"),
    (
        "plugin* global_plugin auth_plugin* auth_opt_*",
        "Caddis has no plugins; it takes over only the password and ACL files that listeners use",
    ),
    ("psk_*", "Caddis has no pre-shared keys"),
    (
        "persistence* retained_persistence autosave_* store_clean_interval",
        "Caddis always writes to disk before it acknowledges, in files of its own",
    ),
    (
        "log_* connection_messages websockets_log_level",
        "Caddis logs to standard error, in a format of its own",
    ),
    ("pid_file user", "leave this to the service manager"),
    (
        "ciphers* dhparamfile tls_version",
        "Caddis always offers TLS 1.2 and 1.3, with forward-secret ciphers",
    ),
    (
        "cafile capath crlfile require_certificate use_identity_as_username \
         use_subject_as_username",
        "Caddis needs it only where a listener requires client certificates",
    ),
    (
        "max_inflight_bytes",
        "sessions.max_inflight and limits.max_output_buffer pace deliveries",
    ),
    (
        "max_queued_bytes memory_limit",
        "backlogs are on disk, which storage.max_size bounds",
    ),
    (
        "queue_qos0_messages",
        "a replay subscription gives a returning client its QoS 0 messages",
    ),
    (
        "use_username_as_clientid",
        "a session always belongs to the user who created it, but clients choose their ids",
    ),
    (
        "include_dir",
        "Mosquitto too follows it only in the main file",
    ),
    (
        "accept_protocol_versions allow_duplicate_messages allow_zero_length_clientid \
         auto_id_prefix check_retain_source disable_client_cert_date_checks enable_control_api \
         http_dir listener_auto_id_prefix maximum_qos packet_buffer_size \
         max_keepalive max_qos max_topic_alias* retain_* retry_interval set_tcp_nodelay \
         sys_interval upgrade_outgoing_qos websockets_*",
        "Caddis has no such setting",
    ),
];

pub fn reason(name: &str) -> &'static str {
    let found = REASONS.iter().find(|(names, _)| is_among(name, names));
    found.map_or("Caddis does not know this directive", |&(_, why)| why)
}

pub fn is_for_bridge(name: &str) -> bool {
    is_among(name, BRIDGE_DIRECTIVES)
}

fn is_among(name: &str, patterns: &str) -> bool {
    (patterns.split_whitespace()).any(|pattern| match pattern.strip_suffix('*') {
        Some(prefix) => name.starts_with(prefix),
        None => name == pattern,
    })
}
