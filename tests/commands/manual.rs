//! The examples in the manual work, in the order given.

use super::*;

#[test]
fn every_command_in_the_manual_succeeds() {
    let broker = Broker::start();
    let blocks = include_str!("../../docs/commands.md")
        .split("```sh\n")
        .skip(1);
    let lines: Vec<_> = blocks
        .flat_map(|rest| rest.lines().take_while(|&line| line != "```"))
        .collect();
    assert!(lines.len() > 20);
    let mut background = Vec::new();
    for line in lines {
        let (line, stays) = line
            .strip_suffix(" &")
            .map_or((line, false), |line| (line, true));
        let mut shell = Command::new("sh");
        shell
            .arg("-c")
            .arg(line.replacen("caddis ", "exec \"$0\" ", 1))
            .arg(caddis().get_program());
        shell
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .env("CADDIS_URL", broker.url("mqtt"));
        let running = Running::start(&mut shell);
        if stays {
            running.line();
            background.push(running);
        } else {
            let finished = running.finish();
            assert_eq!(finished.code, Some(0), "{line}: {finished:?}");
        }
    }
}
