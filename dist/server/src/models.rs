//! Which models are loaded: each from its first request until it has been idle for long enough, or must make room.

use std::fs;
use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};

use kiln_loader::{Duty, Summary};
use kiln_store::Local;

use crate::Server;
use crate::error::{Result, aside};
use crate::runner::Runner;

const SWEEP_INTERVAL: Duration = Duration::from_millis(500);
/// How long a name needs no new search of the stores, which may by then have a newer revision.
const ALIAS_LIFE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Models(Mutex<Table>);

#[derive(Default)]
struct Table {
    entries: Vec<Entry>,
    /// The threads of models that take no more requests, but may still be at work.
    leaving: Vec<JoinHandle<()>>,
    /// The most memory that a model has found on the first device.
    capacity: u64,
}

struct Entry {
    runner: Arc<Runner>,
    thread: JoinHandle<()>,
    /// The name that it was last asked for by, and when the stores last gave this model for it.
    alias: String,
    found: Instant,
    modified: Option<SystemTime>,
    leases: usize,
    last_used: Instant,
    keep_alive: Duration,
}

/// Keeps a model loaded.
pub struct Lease {
    pub server: Arc<Server>,
    runner: Arc<Runner>,
}

/// A loaded model, as reports show it.
pub struct Resident {
    pub model: Local,
    pub place: Summary,
    /// How long it will stay if it is left idle.
    pub remaining: Duration,
}

impl Server {
    /// Starts to load the model if need be.
    pub async fn lease(self: &Arc<Self>, name: &str, keep_alive: Option<Duration>) -> Result<Lease> {
        let lease = |entry: &mut Entry| {
            (entry.leases, entry.alias) = (entry.leases + 1, name.into());
            entry.keep_alive = keep_alive.unwrap_or(entry.keep_alive);
            Lease { server: Arc::clone(self), runner: Arc::clone(&entry.runner) }
        };
        if let Some(entry) = self
            .models
            .swept()
            .entries
            .iter_mut()
            .find(|entry| entry.alias == name && entry.found.elapsed() < ALIAS_LIFE && entry.is_current())
        {
            return Ok(lease(entry));
        }
        let model = self.find(name).await?;
        let mut table = self.models.swept();
        let is_older = |loaded: &Local| loaded.name == model.name && loaded.digest != model.digest;
        table.retire(|entry| !entry.is_current() || is_older(&entry.runner.model));
        if let Some(entry) = table.entries.iter_mut().find(|entry| entry.runner.model.path == model.path) {
            entry.found = Instant::now();
            return Ok(lease(entry));
        }
        table.make_room(model.bytes, self.settings.max_models);
        let modified = modified(&model);
        let (runner, thread) = Runner::start(self, model, std::mem::take(&mut table.leaving))?;
        let (runner, last_used, keep_alive) = (Arc::new(runner), Instant::now(), self.settings.keep_alive);
        Ok(lease(table.entries.push_mut(Entry {
            runner,
            thread,
            alias: String::new(),
            found: last_used,
            modified,
            leases: 0,
            last_used,
            keep_alive,
        })))
    }

    pub async fn find(self: &Arc<Self>, name: &str) -> Result<Local> {
        let (server, name) = (Arc::clone(self), name.to_owned());
        aside(move || server.settings.catalog.find(&name)).await
    }

    pub async fn unload_idle_models(self: Arc<Self>) {
        loop {
            tokio::time::sleep(SWEEP_INTERVAL).await;
            drop(self.models.swept());
        }
    }
}

impl Resident {
    /// Of its first device.
    pub fn variant(&self) -> &str {
        &self.place.devices[0].variant
    }
}

impl Models {
    /// The most recently used first.
    pub fn loaded(&self) -> Vec<Resident> {
        let mut table = self.swept();
        table.entries.sort_by_key(|entry| std::cmp::Reverse(entry.last_used));
        let resident = |entry: &Entry| {
            Some(Resident {
                model: entry.runner.model.clone(),
                place: entry.runner.place()?,
                remaining: entry.remaining(),
            })
        };
        table.entries.iter().filter_map(resident).collect()
    }

    /// Its answers in progress are completed first.
    pub fn unload(&self, model: &Local) {
        self.swept().retire(|entry| entry.runner.model.path == model.path);
    }

    fn swept(&self) -> MutexGuard<'_, Table> {
        let mut table = self.0.lock().unwrap();
        table.retire(|entry| {
            entry.runner.has_failed() || (entry.leases == 0 && (entry.remaining().is_zero() || !entry.is_current()))
        });
        table.leaving.retain(|thread| !thread.is_finished());
        table
    }
}

impl Table {
    fn retire(&mut self, mut is_due: impl FnMut(&Entry) -> bool) {
        self.leaving.extend(self.entries.extract_if(.., |entry| is_due(entry)).map(|entry| entry.thread));
    }

    /// Idle models go first, and of those the one that has been idle longest.
    fn make_room(&mut self, bytes: u64, max_models: usize) {
        self.entries.sort_by_key(|entry| (entry.leases > 0, entry.last_used));
        let places = self.entries.iter().filter_map(|entry| entry.runner.place());
        self.capacity = places.map(|place| place.devices[0].budget_bytes).fold(self.capacity, u64::max);
        // Caches and scratch come on top of a model's file.
        let fits =
            |staying: &[Entry]| staying.iter().map(Entry::bytes).sum::<u64>() + bytes + bytes / 4 <= self.capacity;
        let mut stays = (0..self.entries.len()).map(|first| &self.entries[first..]);
        let staying = stays.find(|staying| staying.len() < max_models && fits(staying)).map_or(0, <[_]>::len);
        self.leaving.extend(self.entries.drain(..self.entries.len() - staying).map(|entry| entry.thread));
    }
}

/// All that a model takes on one device.
pub fn bytes_on(duty: &Duty) -> u64 {
    duty.weight_bytes + duty.cache_bytes + duty.scratch_bytes
}

impl Entry {
    fn bytes(&self) -> u64 {
        self.runner.place().map_or(self.runner.model.bytes, |place| place.devices.iter().map(bytes_on).sum())
    }

    fn remaining(&self) -> Duration {
        self.keep_alive.saturating_sub(if self.leases == 0 { self.last_used.elapsed() } else { Duration::ZERO })
    }

    /// Whether the model's file is still the one that was loaded.
    fn is_current(&self) -> bool {
        self.modified == modified(&self.runner.model)
    }
}

fn modified(model: &Local) -> Option<SystemTime> {
    fs::metadata(&model.path).and_then(|file| file.modified()).ok()
}

impl Deref for Lease {
    type Target = Runner;

    fn deref(&self) -> &Runner {
        &self.runner
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut table = self.server.models.0.lock().unwrap();
        if let Some(entry) = table.entries.iter_mut().find(|entry| Arc::ptr_eq(&entry.runner, &self.runner)) {
            (entry.leases, entry.last_used) = (entry.leases - 1, Instant::now());
        }
    }
}
