//! Deleting a user never widens what it may do.

use serde_json::json;

use crate::fixtures::{PASSWORD, *};
use crate::support::outside::*;
use crate::support::*;
use crate::users::{as_admin, device, may_publish, refusal, try_as_admin, with_one_admin};

fn delete(broker: &Broker, name: &str) -> bool {
    as_admin(broker, "user/delete", json!({"name": name}))["deleted"] == true
}

#[test]
fn a_deleted_user_of_the_password_file_stays_out_until_it_is_set_again() {
    let mut broker = with_one_admin("").start();
    let filed = device("filed", PASSWORD);
    let restriction = json!({"name": "filed", "acl": rules(&["allow all own"])});
    as_admin(&broker, "user/set", restriction.clone());
    assert!(delete(&broker, "filed"));
    broker.restart();

    assert!(!delete(&broker, "filed"));
    assert_eq!(refusal(&broker, &filed), Reason::NOT_AUTHORIZED);
    broker.wait_for_log(&["an admin deleted the user", "user/set"]);
    let page = broker.http().login("filed", PASSWORD).get("/metrics");
    assert_eq!(page.status, 401);
    assert_eq!(
        as_admin(&broker, "user/list", json!({}))["users"],
        json!([])
    );
    let reply = try_as_admin(&broker, "user/get", json!({"name": "filed"}));
    assert_eq!(reply["error"]["code"], "not-found");
    let user = |arguments: &[&str]| {
        let mut command = caddis();
        let login = ["--url", &broker.url("mqtt"), "-u", "admin", "-P", PASSWORD];
        command.arg("user").args(arguments).args(login);
        command
    };
    let listed = succeed(&mut user(&["list", "--deleted"]), "");
    assert_says(&listed, &["filed  deleted"]);
    let error = fail(&mut user(&["get", "filed"]), "", 1);
    assert_says(&error, &["was deleted", "user/set"]);

    as_admin(&broker, "user/set", restriction);
    let mut client = broker.connect(&filed);
    assert!(may_publish(&mut client, "own") && !may_publish(&mut client, "other"));

    // Enabling a deleted name gives it back to the files, and such a record goes without a trace.
    delete(&broker, "filed");
    as_admin(
        &broker,
        "user/set",
        json!({"name": "filed", "disabled": false}),
    );
    assert!(delete(&broker, "filed"));
    assert!(may_publish(&mut broker.connect(&filed), "other"));
}

#[test]
fn a_deleted_user_does_not_come_back_by_a_token() {
    let setup = with_one_admin("[auth.jwt]\nsecret_file = 'secret'");
    let broker = setup.file("secret", TOKEN_SECRET).start();
    for fields in [
        json!({"name": "d1", "acl": rules(&["deny all a"])}),
        json!({"name": "d2", "disabled": true}),
        json!({"name": "d3", "generatePassword": true}),
    ] {
        let name = fields["name"].as_str().unwrap();
        as_admin(&broker, "user/set", fields.clone());
        delete(&broker, name);
        let token = token_for(name, &rules(&["allow all #"]));
        assert_eq!(
            refusal(&broker, &device(name, &token)),
            Reason::NOT_AUTHORIZED
        );
    }
}

#[test]
fn a_user_who_had_only_a_stored_password_changes_nothing_for_others_and_leaves_nothing() {
    let broker = with_one_admin("").start();
    as_admin(
        &broker,
        "user/set",
        json!({"name": "guest", "generatePassword": true}),
    );
    assert!(may_publish(
        &mut broker.connect(&device("filed", PASSWORD)),
        "any"
    ));
    delete(&broker, "guest");

    std::fs::write(broker.path("passwd"), passwords(&["admin", "guest"])).unwrap();
    broker.wait_for_log(&["reloaded", "passwd"]);
    assert!(may_publish(
        &mut broker.connect(&device("guest", PASSWORD)),
        "any"
    ));
}
