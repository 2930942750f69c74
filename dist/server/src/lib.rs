//! `kiln serve`: OpenAI's and Ollama's HTTP APIs over the loader's engines.
//!
//! A request passes the [`guard`], and its API's module reads it into an [`ask::Ask`]. That becomes jobs for the
//! [`runner`] of one of the [`models`], whose events come back as [`answers`] for the API's module to write.

mod answers;
mod ask;
mod body;
mod catalog;
mod duration;
mod error;
mod fields;
mod guard;
mod metrics;
mod models;
mod ollama;
mod openai;
mod runner;

use std::fmt::Display;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use axum::extract::{Request, State};
use axum::response::Response;
use axum::routing::get;
use axum::serve::ListenerExt;
use axum::{Router, middleware};
use kiln_loader::{Install, Options};
use tokio::sync::{Semaphore, oneshot};

pub use catalog::Catalog;
pub use duration::parse_duration;
use error::Error;
pub use guard::Access;
use metrics::Metrics;
use models::{Models, Resident};

/// Threads that read requests and build their prompts. More would only take cores from the models.
const PREPARING_THREADS: usize = 4;
/// How long connections get to end after the last answer.
const FAREWELL: Duration = Duration::from_secs(2);

pub struct Settings {
    pub install: Install,
    /// For every model. Its `sequences` are the most answers that one works on at a time.
    pub engine: Options,
    pub catalog: Catalog,
    pub access: Access,
    /// How many more answers may wait.
    pub queue: u32,
    pub max_models: usize,
    /// How long an idle model stays loaded, unless a request says otherwise.
    pub keep_alive: Duration,
    pub max_body_bytes: usize,
    /// Tells the user something in a line.
    pub note: fn(&dyn Display),
}

/// What all requests share.
struct Server {
    settings: Settings,
    models: Models,
    metrics: Metrics,
    /// One for each answer that may be in progress or waiting.
    places: Arc<Semaphore>,
}

type Shared = State<Arc<Server>>;

/// Serves until a signal has come and every answer is complete.
pub fn serve(listener: TcpListener, settings: Settings) -> Result<()> {
    // One thread keeps up with any engine, and wakes the fewest cores that a CPU model is using.
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_all().max_blocking_threads(PREPARING_THREADS).build()?;
    let places = Arc::new(Semaphore::new(settings.places() as usize));
    let server = Arc::new(Server { settings, models: Models::default(), metrics: Metrics::default(), places });
    let outcome = runtime.block_on(server.run(listener));
    runtime.shutdown_background();
    outcome
}

impl Settings {
    fn places(&self) -> u32 {
        self.queue.saturating_add(self.engine.sequences as u32)
    }
}

impl Server {
    async fn run(self: Arc<Self>, listener: TcpListener) -> Result<()> {
        let (note, mut stop) = (self.settings.note, stop_signals().context("cannot handle signals")?);
        if let Some(name) = self.settings.catalog.first_name() {
            tokio::select! {
                lease = self.lease(name, None) => lease?.loaded().await?,
                () = stop() => return Ok(()),
            };
        }
        tokio::spawn(Arc::clone(&self).unload_idle_models());

        listener.set_nonblocking(true)?;
        note(&format_args!("listening on http://{}", listener.local_addr()?));
        let listener = tokio::net::TcpListener::from_std(listener)?.tap_io(|stream| {
            _ = stream.set_nodelay(true);
            // A client that has stopped reading would keep its places, and hold up a drain.
            #[cfg(target_os = "linux")]
            let _ = socket2::SockRef::from(&*stream).set_tcp_user_timeout(Some(Duration::from_secs(60)));
        });
        let (close, closed) = oneshot::channel();
        let serving = axum::serve(listener, self.router()).with_graceful_shutdown(async { _ = closed.await });
        let serving = tokio::spawn(serving.into_future());

        stop().await;
        _ = close.send(());
        note(&"stopping once the answers in progress are complete; a second signal stops at once");
        let all = self.settings.places() as usize;
        let drained = async {
            while self.places.available_permits() < all {
                tokio::time::sleep(FAREWELL).await;
            }
            tokio::time::sleep(FAREWELL).await;
        };
        tokio::select! {
            _ = serving => Ok(()),
            () = drained => Ok(()),
            () = stop() => Err(anyhow!("stopped with {} answers unfinished", all - self.places.available_permits())),
        }
    }

    fn router(self: &Arc<Self>) -> Router {
        let unknown = |status| {
            move |request: Request| async move {
                let error = Error::new(status, format!("Kiln has no {} {}", request.method(), request.uri().path()));
                body::discard(request.into_body());
                error
            }
        };
        Router::new()
            .route("/", get("Kiln is running"))
            .route("/health", get(health))
            .route("/metrics", get(metrics::report))
            .merge(openai::routes())
            .merge(ollama::routes())
            .fallback(unknown(axum::http::StatusCode::NOT_FOUND))
            .method_not_allowed_fallback(unknown(axum::http::StatusCode::METHOD_NOT_ALLOWED))
            .layer(middleware::from_fn_with_state(Arc::clone(self), guard::check))
            .with_state(Arc::clone(self))
    }
}

/// It needs no key, so it names no model.
async fn health(State(server): Shared) -> Response {
    let loaded = server.models.loaded();
    let variants: Vec<_> = loaded.iter().map(Resident::variant).collect();
    body::json(serde_json::json!({"status": "ok", "variant": variants.first(), "variants": variants}))
}

/// Each call waits for the next Ctrl-C or SIGTERM.
#[cfg(unix)]
fn stop_signals() -> std::io::Result<impl AsyncFnMut()> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move || _ = tokio::select! { heard = interrupt.recv() => heard, heard = terminate.recv() => heard })
}

/// Each call waits for the next Ctrl-C or Ctrl-Break.
#[cfg(windows)]
fn stop_signals() -> std::io::Result<impl AsyncFnMut()> {
    let (mut interrupt, mut terminate) = (tokio::signal::windows::ctrl_c()?, tokio::signal::windows::ctrl_break()?);
    Ok(async move || _ = tokio::select! { heard = interrupt.recv() => heard, heard = terminate.recv() => heard })
}
