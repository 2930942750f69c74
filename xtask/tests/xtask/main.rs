//! The builder and the installer, as their users call them.

mod install;
mod plan;
mod stages;

use std::path::Path;
use std::process::Command;

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// All that `command` printed, provided that it ended with `status`.
fn ends_with(status: i32, command: &mut Command) -> String {
    let output = command.output().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(status), "{printed}");
    printed
}

fn passes(command: &mut Command) -> String {
    ends_with(0, command)
}

fn fails(command: &mut Command) -> String {
    ends_with(1, command)
}
