//! The how-to for history, from top to bottom.

use std::fs;

use crate::read;
use crate::support::Broker;
use crate::support::manual::Shell;

/// The text with every time in it made the same.
fn without_times(text: &str) -> String {
    let is_time = |word: &str| {
        word.trim_end_matches([' ', ','])
            .parse::<jiff::Timestamp>()
            .is_ok()
    };
    let words = text.split_inclusive([' ', ',', '\n']);
    words
        .map(|word| if is_time(word) { "TIME " } else { word })
        .collect()
}

/// Runs each block of commands that `is_run`, and compares its output with the text after it.
fn follow_the_page(is_run: impl Fn(&str) -> bool) -> Broker {
    let (page, broker) = (read("docs/how-to/history.md"), Broker::start());
    let (mut printed, mut compared) = (String::new(), 0);
    for block in page.split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("sh", commands) if is_run(commands) => printed = Shell::against(&broker).run(commands),
            ("sh", _) => {}
            ("toml", config) => fs::write(broker.path("caddis.toml"), config).unwrap(),
            (_, promised) => {
                assert_eq!(without_times(&printed), without_times(promised));
                compared += 1;
            }
        }
    }
    assert_eq!(compared, 4);
    broker
}

#[test]
fn the_history_page_prints_what_it_says() {
    follow_the_page(|commands| !commands.contains("curl") && !commands.contains("gnuplot"));
}

#[test]
#[ignore = "needs curl and gnuplot"]
fn the_history_page_plots_and_downloads() {
    let broker = follow_the_page(|_| true);
    let file = |name| fs::read_to_string(broker.path(name)).unwrap();
    assert!(file("roof.svg").contains("<title>mean</title>"));
    assert!(file("devices.csv").ends_with(",devices/roof/air,-1.5,63\n"));
}
