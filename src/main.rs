//! The `caddis` command.

fn main() -> std::process::ExitCode {
    caddis::run_command_line()
}
