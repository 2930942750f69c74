//! Downloads pinned conda packages and unpacks them into one folder.
//!
//! `kiln-fetch CHANNEL FOLDER SUBDIR/FILE.conda=SHA256...`, where CHANNEL is a name or a mirror's address.
//! It honours the system's certificates and proxy variables, and unpacks nothing that misses its pin.

use std::io::Cursor;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rattler_conda_types::{Channel, ChannelConfig};
use sha2::{Digest, Sha256};
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

const ATTEMPTS: u64 = 3;
const LARGEST_PACKAGE: u64 = 1 << 30;

fn main() -> ExitCode {
    let Err(error) = run(&std::env::args().skip(1).collect::<Vec<_>>()) else { return ExitCode::SUCCESS };
    eprintln!("{error:#}");
    ExitCode::FAILURE
}

fn run(arguments: &[String]) -> Result<()> {
    let [channel, folder, pins @ ..] = arguments else { bail!("usage: kiln-fetch CHANNEL FOLDER FILE=SHA256...") };
    let channel = Channel::from_str(channel, &ChannelConfig::default_with_root_dir(folder.into()))?;
    let agent = agent();
    for pin in pins {
        let (file, pinned) = pin.split_once('=').context("a pin is FILE=SHA256")?;
        let url = channel.base_url.url().join(file)?;
        let package = download(&agent, url.as_str()).with_context(|| format!("cannot download {file}"))?;
        let found = format!("{:x}", Sha256::digest(&package));
        ensure!(found == pinned, "{file} has the SHA-256 {found}, but its pin is {pinned}");
        unpack(&package, Path::new(folder)).with_context(|| format!("cannot unpack {file}"))?;
    }
    Ok(())
}

#[allow(
    deprecated,
    reason = "ring has no post-quantum key exchange, but compiles in seconds; the pins vouch for the bytes"
)]
fn agent() -> Agent {
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    Agent::config_builder()
        .tls_config(tls.build())
        .timeout_connect(Some(Duration::from_secs(30)))
        .timeout_recv_response(Some(Duration::from_secs(300)))
        .timeout_recv_body(Some(Duration::from_secs(1800)))
        .build()
        .into()
}

/// The body at `url`. Anything but a refusal is tried again.
fn download(agent: &Agent, url: &str) -> Result<Vec<u8>, ureq::Error> {
    let get = || agent.get(url).call()?.body_mut().with_config().limit(LARGEST_PACKAGE).read_to_vec();
    for attempt in 1..ATTEMPTS {
        match get() {
            settled @ (Ok(_) | Err(ureq::Error::StatusCode(400..=428))) => return settled,
            Err(_) => std::thread::sleep(Duration::from_secs(attempt)),
        }
    }
    get()
}

/// A `.conda` file is a zip whose `pkg-*.tar.zst` holds the files.
fn unpack(package: &[u8], folder: &Path) -> Result<()> {
    let mut zip = zip::ZipArchive::new(Cursor::new(package))?;
    let mut entries = 0..zip.len();
    let is_payload = |index: &usize| zip.by_index_raw(*index).is_ok_and(|file| file.name_raw().starts_with(b"pkg-"));
    let payload = entries.find(is_payload).context("it has no payload")?;
    let files = ruzstd::decoding::StreamingDecoder::new(zip.by_index(payload)?)?;
    Ok(tar::Archive::new(files).unpack(folder)?)
}
