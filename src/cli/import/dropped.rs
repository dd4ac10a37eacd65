//! What to say of the directives that have no counterpart.

/// Names, which may end in `*`, and the reason that they share.
const REASONS: &[(&str, &str)] = &[
    (
        "connection address addresses topic bridge_* remote_* local_* cleansession clientid \
         username password idle_timeout keepalive_interval notification* restart_timeout \
         round_robin start_type threshold try_private",
        "Caddis makes no bridges; let a Mosquitto bridge connect to it",
    ),
    (
        "plugin* global_plugin auth_plugin* auth_opt_*",
        "Caddis has no plugins",
    ),
    ("psk_*", "Caddis has no pre-shared keys"),
    (
        "persistence* autosave_* store_clean_interval",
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
         auto_id_prefix check_retain_source disable_client_cert_date_checks http_dir \
         max_keepalive max_qos max_topic_alias* retain_* retry_interval set_tcp_nodelay \
         sys_interval upgrade_outgoing_qos websockets_*",
        "Caddis has no such setting",
    ),
];

pub fn reason(name: &str) -> &'static str {
    let is_match = |pattern: &str| match pattern.strip_suffix('*') {
        Some(prefix) => name.starts_with(prefix),
        None => name == pattern,
    };
    let mut reasons = REASONS.iter();
    let found = reasons.find(|(names, _)| names.split_whitespace().any(is_match));
    found.map_or("Caddis does not know this directive", |&(_, why)| why)
}
