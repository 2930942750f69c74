//! The standard streams. Results go to stdout, and all else to stderr.

use std::fmt::{self, Display};
use std::io::{self, ErrorKind, IsTerminal, Read, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, anyhow, ensure};

/// The reader of stdout has gone, as `head` does. That ends the program, but is no failure.
#[derive(Debug)]
pub struct Closed;

impl Display for Closed {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("standard output is closed")
    }
}

/// Writes to stdout at once.
pub fn print(text: &str) -> Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(text.as_bytes()).and_then(|()| out.flush()).map_err(|error| match error.kind() {
        ErrorKind::BrokenPipe => anyhow!(Closed),
        _ => anyhow!(error).context("cannot write to standard output"),
    })
}

/// Writes to stderr. If that fails, there is nowhere left to say so.
pub fn aside(text: &str) {
    _ = io::stderr().write_all(text.as_bytes());
}

/// Whether stderr shows ANSI styles. A Windows console does only once it is asked to.
pub fn has_styles() -> bool {
    io::stderr().is_terminal() && anstyle_query::windows::enable_ansi_colors() != Some(false)
}

/// From now on Ctrl-C raises `flag`, and does not end the program.
pub fn catch_ctrl_c(flag: Arc<AtomicBool>) -> Result<()> {
    #[cfg(unix)]
    signal_hook::flag::register(signal_hook::consts::SIGINT, flag)?;
    #[cfg(windows)]
    ctrlc::set_handler(move || flag.store(true, std::sync::atomic::Ordering::Relaxed))?;
    Ok(())
}

/// Tells the user something in a line of its own.
pub fn note(line: impl Display) {
    aside(&format!("kiln: {line}\n"));
}

/// Reads all of stdin, which must be UTF-8 and at most `limit_mib` long.
pub fn read_input(limit_mib: u64) -> Result<String> {
    let (limit, mut bytes) = (limit_mib << 20, Vec::new());
    io::stdin().take(limit + 1).read_to_end(&mut bytes).context("cannot read standard input")?;
    ensure!(bytes.len() as u64 <= limit, "standard input is over the limit of {limit_mib} MiB");
    String::from_utf8(bytes).map_err(|error| {
        anyhow!("standard input is not UTF-8 text (at byte {}): save it as UTF-8", error.utf8_error().valid_up_to())
    })
}
