//! An import lets in nobody whom the original refused.

use std::fs;
use std::process::Output;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

const TLS: &str = "certfile /c;keyfile /k;cafile ca.crt";

/// The first file is the main one, and `;` stands for a line end.
fn import(files: &[(&str, &str)]) -> Output {
    let folder = TempDir::new().unwrap();
    fs::create_dir(folder.path().join("conf.d")).unwrap();
    for (name, text) in files {
        fs::write(folder.path().join(name), text.replace(';', "\n")).unwrap();
    }
    super::import(&folder.path().join(files[0].0))
}

/// The ports that are kept, and whether a client with no name is let in.
fn ways_in(files: &[(&str, &str)]) -> (Vec<u16>, bool) {
    let output = import(files);
    assert!(output.status.success(), "{output:?}");
    let toml = String::from_utf8(output.stdout).unwrap();
    let ports = toml.lines().filter_map(|line| {
        let rest = line.strip_prefix("bind = \"0.0.0.0:")?;
        rest.trim_end_matches('"').parse().ok()
    });
    (ports.collect(), toml.contains("\nallow_anonymous = true"))
}

#[test]
fn included_files_are_sorted_in_upper_case() {
    for [earlier, later] in [
        ["default", "_local"],
        ["a", "B"],
        ["Ab", "aa"],
        ["az", "a_"],
    ] {
        let [earlier, later] = [earlier, later].map(|name| format!("conf.d/{name}.conf"));
        let files = [
            ("m.conf", "listener 1;include_dir conf.d"),
            (&earlier, "allow_anonymous true"),
            (&later, "allow_anonymous false"),
        ];
        assert_eq!(ways_in(&files), (vec![1], false), "{later}");
    }
}

#[test]
fn a_listener_that_needs_a_name_admits_no_nameless_client() {
    let needs_name = "use_username_as_clientid true";
    let mutual = format!("{TLS};require_certificate true;{needs_name}");
    for (second, ports, is_anonymous) in [
        (needs_name.to_owned(), &[1][..], true),
        (format!("{needs_name};password_file /p"), &[1, 2], false),
        (format!("{TLS};use_identity_as_username true"), &[1], true),
        (format!("{TLS};use_subject_as_username true"), &[1], true),
        (mutual.clone(), &[1], true),
        // Here the certificate gives the name.
        (
            format!("{mutual};use_identity_as_username true"),
            &[1, 2],
            true,
        ),
    ] {
        let lines = format!("allow_anonymous true;listener 1;listener 2;{second}");
        let found = ways_in(&[("m.conf", &lines)]);
        assert_eq!(found, (ports.to_vec(), is_anonymous), "{second}");
    }
    for alone in ["", "allow_anonymous true;listener 1;"] {
        assert!(!ways_in(&[("m.conf", &format!("{alone}{needs_name}"))]).1);
    }
}

#[test]
fn a_ca_that_mosquitto_does_not_trust_without_its_root_is_not_trusted() {
    let ca = |name: &str| {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params
    };
    let key = || KeyPair::generate().unwrap();
    let root = CertifiedIssuer::self_signed(ca("root"), key()).unwrap();
    let middle = ca("middle").signed_by(&key(), &root).unwrap().pem();
    let lines = format!("listener 1;{TLS};require_certificate true;use_identity_as_username true");
    let ports = |cafile: &str| ways_in(&[("m.conf", &lines), ("ca.crt", cafile)]).0;
    assert!(ports(&middle).is_empty());
    assert_eq!(ports(&(middle + &root.pem())), [1]);
}

#[test]
fn a_file_that_versions_of_mosquitto_read_differently_stops_the_import() {
    for (lines, place) in [
        (
            "per_listener_settings true;per_listener_settings false",
            "line 2: per_listener_settings",
        ),
        ("listener 1;port 2;mount_point a/", "line 3: mount_point"),
        (
            "per_listener_settings true;listener 1;port 2;allow_anonymous true",
            "line 4: allow_anonymous",
        ),
    ] {
        let output = import(&[("m.conf", lines)]);
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && said.contains(place), "{said}");
    }
}
