//! `kiln serve`.

use std::net::{TcpListener, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use kiln_loader::{Install, Options};
use kiln_server::{Access, Catalog, Settings};

use crate::console;
use crate::model::{self, Engine};

#[derive(clap::Args)]
pub struct Serve {
    /// A model to load at once and list first; those that `kiln list` shows are served too
    model: Option<PathBuf>,
    /// The address to listen on
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes any that is free
    #[arg(long, value_name = "N", default_value_t = 11434)]
    port: u16,
    /// Require this key, as `Authorization: Bearer KEY`
    #[arg(long, value_name = "KEY", env = "KILN_API_KEY", hide_env_values = true, help_heading = "Access")]
    api_key: Option<String>,
    /// Listen beyond loopback without a key
    #[arg(long, help_heading = "Access")]
    no_api_key: bool,
    /// On loopback, also take requests that are addressed to this name; may be repeated
    #[arg(long, value_name = "NAME", help_heading = "Access")]
    allow_host: Vec<String>,
    /// Also take requests from the web pages of this origin, which may end in *; may be repeated
    #[arg(long, value_name = "ORIGIN", help_heading = "Access")]
    allow_origin: Vec<String>,
    /// The most answers that a model works on at a time
    #[arg(long, value_name = "N", default_value_t = 64, help_heading = "Limits")]
    #[arg(value_parser = value_parser!(u16).range(1..=1024))]
    parallel: u16,
    /// How many more may wait; further requests get status 503
    #[arg(long, value_name = "N", default_value_t = 256, help_heading = "Limits")]
    queue: u16,
    /// The largest body of a request, in MiB; a larger one gets status 413
    #[arg(long, value_name = "MIB", default_value_t = 8, help_heading = "Limits")]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    max_body: u16,
    /// The most models that are loaded at a time
    #[arg(long, value_name = "N", default_value_t = 3, help_heading = "Limits")]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    max_models: u16,
    /// How long an idle model stays loaded, such as 90s or 1h; -1 is for ever
    #[arg(long, value_name = "TIME", default_value = "5m", allow_hyphen_values = true, help_heading = "Limits")]
    #[arg(value_parser = kiln_server::parse_duration)]
    keep_alive: Duration,
    #[command(flatten)]
    engine: Engine,
}

impl Serve {
    pub fn run(self) -> Result<()> {
        let (host, port) = (self.host.trim_matches(['[', ']']), self.port);
        let failure = || format!("cannot listen on port {port} of {host} (see --host and --port)");
        let addresses = Vec::from_iter((host, port).to_socket_addrs().with_context(failure)?);
        let is_loopback = addresses.iter().all(|address| address.ip().to_canonical().is_loopback());
        let key = self.api_key.map(|key| key.trim().to_owned()).filter(|key| !key.is_empty());
        ensure!(
            is_loopback || key.is_some() || self.no_api_key,
            "other machines could reach {host}: give a key with --api-key or KILN_API_KEY, or pass --no-api-key"
        );
        ensure!(
            key.iter().all(|key| key.bytes().all(|byte| byte.is_ascii_graphic())),
            "the API key must be one ASCII word"
        );
        let listener = TcpListener::bind(&addresses[..]).with_context(failure)?;

        let first = self.model.map(|name| model::locate(&name).map(|model| (model, name.display().to_string())));
        let hosts = is_loopback.then(|| [self.allow_host, vec![host.into()]].concat());
        let settings = Settings {
            install: Install::of_this_program()?,
            engine: Options { sequences: self.parallel.into(), ..self.engine.options() },
            catalog: Catalog { first: first.transpose()?, store: model::store() },
            access: Access { key, hosts, origins: self.allow_origin },
            queue: self.queue.into(),
            max_models: self.max_models.into(),
            keep_alive: self.keep_alive,
            max_body_bytes: usize::from(self.max_body) << 20,
            note: |line| console::note(line),
        };
        kiln_server::serve(listener, settings)
    }
}
