//! One loaded model: a thread that owns its engine, and passes jobs to it and their events back.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::thread::{self, JoinHandle};

use kiln_gguf::Gguf;
use kiln_loader::{Client, Engine, Event, Job, JobId, Loader, Notice, Order, Summary};
use kiln_sampling::Spellings;
use kiln_store::Local;
use kiln_text::{Prompter, Tokenizer};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::watch;

use crate::Server;
use crate::error::{Error, Result};

/// The model unloads when this has been dropped and its last job has ended.
pub struct Runner {
    pub model: Local,
    orders: mpsc::Sender<(Order, Option<Listener>)>,
    loaded: watch::Receiver<Option<Result<Arc<Loaded>>>>,
    place: Arc<Mutex<Option<Summary>>>,
}

/// What requests need of a model.
pub struct Loaded {
    pub prompter: Prompter,
    /// The most tokens that its context can come to hold.
    pub longest_context: usize,
    spellings: OnceLock<Arc<Spellings>>,
}

/// Takes the events of one job, each with this number. A client that reads slowly holds up no engine.
pub struct Listener(pub usize, pub UnboundedSender<(usize, Result<Event>)>);

impl Runner {
    /// Loads the model once the threads of `leaving` models have ended, and so made room.
    pub fn start(server: &Arc<Server>, model: Local, leaving: Vec<JoinHandle<()>>) -> Result<(Self, JoinHandle<()>)> {
        let ((orders, inbox), (publish, loaded)) = (mpsc::channel(), watch::channel(None));
        let runner = Self { model: model.clone(), orders, loaded, place: Arc::default() };
        let (server, place) = (Arc::clone(server), Arc::clone(&runner.place));
        let run = move || {
            leaving.into_iter().for_each(|thread| _ = thread.join());
            let (mut engine, loaded) = match load(&server, &model) {
                Ok(loaded) => loaded,
                Err(error) => return drop(publish.send(Some(Err(Error::internal(error))))),
            };
            let mut desk = Desk { server: &server, place, inbox, first: None, listeners: HashMap::new() };
            desk.placed(engine.placement());
            _ = publish.send(Some(Ok(Arc::new(loaded))));
            let outcome = desk.serve(&mut engine);
            drop((publish, engine));
            let why = outcome.err().map(|error| format!(" after an error: {error}")).unwrap_or_default();
            (server.settings.note)(&format_args!("unloaded {}{why}", model.name));
        };
        Ok((runner, thread::Builder::new().spawn(run).map_err(Error::internal)?))
    }

    pub async fn loaded(&self) -> Result<Arc<Loaded>> {
        let mut loaded = self.loaded.clone();
        let outcome = loaded.wait_for(Option::is_some).await.ok().and_then(|outcome| outcome.clone());
        outcome.unwrap_or_else(|| Err(Error::internal("the model failed to load")))
    }

    pub fn has_failed(&self) -> bool {
        self.loaded.has_changed().is_err()
    }

    /// Where the model is, once it has loaded.
    pub fn place(&self) -> Option<Summary> {
        self.place.lock().unwrap().clone()
    }

    /// If the model has failed, the listener is dropped unheard.
    pub fn start_job(&self, job: Job, listener: Listener) -> JobId {
        let id = JobId::unique();
        _ = self.orders.send((Order::Start(id, job.into()), Some(listener)));
        id
    }

    pub fn cancel(&self, id: JobId) {
        _ = self.orders.send((Order::Cancel(id), None));
    }
}

impl Loaded {
    pub fn spellings(&self) -> Arc<Spellings> {
        let stops = || self.prompter.tokenizer().stop_tokens().into();
        Arc::clone(
            self.spellings.get_or_init(|| Spellings { tokens: self.prompter.spellings(), stops: stops() }.into()),
        )
    }
}

fn load(server: &Arc<Server>, model: &Local) -> anyhow::Result<(Engine, Loaded)> {
    let (shared, name) = (Arc::clone(server), model.name.clone());
    let notify = move |notice: Notice| {
        (shared.settings.note)(&format_args!("{name}: {notice}"));
        match notice {
            Notice::Picked { .. } | Notice::Split(_) => _ = shared.metrics.loads.fetch_add(1, Relaxed),
            Notice::Problem(_) => _ = shared.metrics.problems.fetch_add(1, Relaxed),
            _ => {}
        }
    };
    let loader = Loader::start(&server.settings.install, server.settings.engine.clone(), notify)?;
    let prompter = Prompter::new(Tokenizer::new(&Gguf::open(&model.path)?)?)?;
    let engine = loader.open_for_many(&model.path)?;
    let loaded = Loaded { prompter, longest_context: engine.longest_context(), spellings: OnceLock::new() };
    Ok((engine, loaded))
}

/// The engine's client.
struct Desk<'a> {
    server: &'a Server,
    place: Arc<Mutex<Option<Summary>>>,
    inbox: mpsc::Receiver<(Order, Option<Listener>)>,
    /// The order that ended a wait.
    first: Option<(Order, Option<Listener>)>,
    /// And whether each one's job has had a slot.
    listeners: HashMap<JobId, (Listener, bool)>,
}

impl Desk<'_> {
    fn serve(mut self, engine: &mut Engine) -> Result<()> {
        while let Ok(first) = self.inbox.recv() {
            self.first = Some(first);
            if let Err(error) = engine.answer(&mut self).map_err(Error::internal) {
                while self.order().is_some() {}
                for id in Vec::from_iter(self.listeners.keys().copied()) {
                    self.dismiss(id).inspect(|Listener(number, events)| _ = events.send((*number, Err(error.clone()))));
                }
                return Err(error);
            }
        }
        Ok(())
    }

    fn dismiss(&mut self, id: JobId) -> Option<Listener> {
        let (listener, has_started) = self.listeners.remove(&id)?;
        self.server.metrics.running.fetch_sub(has_started.into(), Relaxed);
        Some(listener)
    }
}

impl Client for Desk<'_> {
    fn order(&mut self) -> Option<Order> {
        let (order, listener) = self.first.take().or_else(|| self.inbox.try_recv().ok())?;
        match order {
            Order::Start(id, _) => self.listeners.extend(listener.map(|listener| (id, (listener, false)))),
            Order::Cancel(id) => _ = self.dismiss(id),
        }
        Some(order)
    }

    fn placed(&mut self, summary: &Summary) {
        *self.place.lock().unwrap() = Some(summary.clone());
    }

    fn hear(&mut self, id: JobId, event: Event) {
        let Some((Listener(number, events), has_started)) = self.listeners.get_mut(&id) else { return };
        if matches!(event, Event::Started { .. }) && !std::mem::replace(has_started, true) {
            self.server.metrics.running.fetch_add(1, Relaxed);
        }
        let (number, events) = (*number, events.clone());
        if matches!(event, Event::Finished(_) | Event::Refused(_)) {
            self.dismiss(id);
        }
        _ = events.send((number, Ok(event)));
    }
}
