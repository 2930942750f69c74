//! The interactive chat, typed into a pseudo-terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::FromRawFd;
use std::os::unix::process::CommandExt;
use std::process::Child;
use std::ptr::{null, null_mut};

use crate::install::{Install, MODEL};

const PROMPT: &str = ">>> ";
/// The line editor turns bracketed paste off once it has a line.
const ACCEPTED: &str = "\x1b[?2004l";

struct Terminal {
    screen: File,
    kiln: Child,
}

impl Terminal {
    fn chat(install: &Install, options: &[&str]) -> Self {
        let (mut near, mut far) = (0, 0);
        let mut command = install.kiln(&[&["run", MODEL, "--temp", "0"], options].concat());
        // SAFETY: `openpty` hands over two new descriptors, and `login_tty` only makes system calls.
        let (screen, far_end) = unsafe {
            assert_eq!(libc::openpty(&mut near, &mut far, null_mut(), null(), null()), 0);
            command.pre_exec(move || {
                libc::close(near);
                libc::login_tty(far);
                // Ends a chat that never shows what the test waits for.
                libc::alarm(60);
                Ok(())
            });
            (File::from_raw_fd(near), File::from_raw_fd(far))
        };
        let mut terminal = Self { screen, kiln: command.spawn().unwrap() };
        drop(far_end);
        terminal.send("", PROMPT);
        terminal
    }

    /// Types `keys`, and returns what is shown up to `awaited`.
    fn send(&mut self, keys: &str, awaited: &str) -> String {
        self.screen.write_all(keys.as_bytes()).unwrap();
        let (mut shown, mut byte) = (Vec::new(), [0]);
        while !shown.ends_with(awaited.as_bytes()) {
            self.screen.read_exact(&mut byte).unwrap_or_else(|_| panic!("{}", shown.escape_ascii()));
            shown.extend(byte);
        }
        String::from_utf8_lossy(&shown).into_owned()
    }

    /// Sends a message, and returns what is shown after it.
    fn say(&mut self, message: &str) -> String {
        self.send(&format!("{message}\r"), ACCEPTED);
        self.send("", PROMPT)
    }

    fn leave(mut self) {
        self.send("\x04", "\n");
        assert!(self.kiln.wait().unwrap().success());
    }
}

#[test]
fn a_chat_remembers_until_it_is_cleared_or_full() {
    let install = Install::new();
    let mut terminal = Terminal::chat(&install, &["-n", "5", "--ctx", "200"]);
    let first = terminal.say("Hi");
    assert_ne!(terminal.say("Hi"), first);
    terminal.say("/clear");
    assert!(terminal.say(&"x".repeat(300)).contains("but the context holds 200"));
    assert_eq!(terminal.say("Hi"), first);
    assert!((0..10).any(|_| terminal.say("Hi").contains("dropped the oldest")));
    terminal.leave();
}

#[test]
fn ctrl_c_stops_only_the_answer() {
    let install = Install::new();
    // Rewarding repeats keeps the answer from ending by itself.
    let mut terminal = Terminal::chat(&install, &["--frequency-penalty", "-100", "--ctx", "50000"]);
    for _ in 0..2 {
        terminal.send("Hi\r", ACCEPTED);
        terminal.screen.read_exact(&mut [0; 50]).unwrap();
        assert!(!terminal.send("\x03", PROMPT).contains("cut short"));
    }
    terminal.leave();
}
