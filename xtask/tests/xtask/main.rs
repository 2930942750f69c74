//! The builder and the installers, as their users call them.

mod install;
mod packages;
mod plan;
mod shards;
mod stages;

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

const XTASK: &str = env!("CARGO_BIN_EXE_xtask");

/// Smoke records its evidence in the checkout, so the tests that read it back take turns.
fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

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

fn executable(path: &Path, bytes: &[u8]) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
    fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
}

/// Serves the files of `folder`, and returns their address.
fn serve(folder: PathBuf) -> String {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", server.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut client in server.incoming().flatten() {
            let request: Vec<_> =
                BufReader::new(&client).lines().map_while(|line| line.ok().filter(|l| !l.is_empty())).collect();
            let response = match fs::read(folder.join(&request[0].split(' ').nth(1).unwrap()[1..])) {
                Ok(body) => [b"HTTP/1.0 200 OK\r\n\r\n", &body[..]].concat(),
                Err(_) => b"HTTP/1.0 404 Not Found\r\n\r\n".into(),
            };
            client.write_all(&response).unwrap();
        }
    });
    address
}
