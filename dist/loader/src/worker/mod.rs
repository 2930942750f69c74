//! The worker process: the only place where a driver or a variant is loaded. It does as it is told, and knows no
//! policy.

mod answer;
mod driver;
mod scheduler;
mod slots;
mod split;

use std::cell::RefCell;
use std::ffi::OsStr;
use std::io::BufReader;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::{env, thread};

use kiln_abi::{Backend, Gpu, Variant};
use kiln_model::Outline;

use crate::failure::Failure;
use crate::os;
use crate::protocol::{Floats, Helper, Leg, Load, Message, Reply, Request, Role};
use answer::Compiler;
use driver::Driver;
use scheduler::Scheduler;
use split::{Part, Split};

/// The one argument that a worker is started with.
pub const ARGUMENT: &str = "--kiln-worker";

static PREPARED: AtomicBool = AtomicBool::new(false);
static CANCELLED: AtomicBool = AtomicBool::new(false);

/// Call this first in `main`. Workers are copies of the running program, and in one of them it never returns.
pub fn become_worker_if_asked() {
    PREPARED.store(true, Ordering::Relaxed);
    if env::args_os().skip(1).eq([ARGUMENT]) {
        // A channel fails only when the host is gone, and then there is nobody to tell.
        _ = serve();
        os::exit_now();
    }
}

/// Whether a copy of this program would become a worker.
pub fn is_prepared() -> bool {
    PREPARED.load(Ordering::Relaxed)
}

fn serve() -> std::io::Result<()> {
    let channel = os::attach_to_host()?;
    let mut incoming = BufReader::new(channel.try_clone()?);
    let ((sender, requests), (relay, relayed)) = (mpsc::channel(), mpsc::channel());
    let host = Rc::new(Host { channel: channel.into(), relayed });
    // This thread ends the worker with its host, however the host ends and wherever the other threads are stuck.
    thread::spawn(move || {
        while let Ok(request) = Request::read(&mut incoming) {
            match request {
                Request::Cancel => CANCELLED.store(true, Ordering::Relaxed),
                Request::Relayed(stream) => _ = relay.send(stream),
                request => {
                    CANCELLED.store(false, Ordering::Relaxed);
                    _ = sender.send(request);
                }
            }
        }
        os::exit_now()
    });
    let mut worker = Worker::default();
    loop {
        let is_busy = worker.scheduler.as_ref().is_some_and(Scheduler::is_busy);
        let outcome = match if is_busy { requests.try_recv().ok() } else { requests.recv().ok() } {
            Some(Request::Spellings(spellings)) => {
                worker.compiler = Compiler::new(spellings);
                continue;
            }
            Some(Request::Orders(orders)) => {
                let scheduler = worker.scheduler.as_mut().expect(IN_ORDER);
                orders.into_iter().for_each(|order| scheduler.obey(order, &worker.compiler));
                continue;
            }
            Some(request) => worker.answer(request, &host),
            None => worker.scheduler().step().map(Reply::Step),
        };
        outcome.unwrap_or_else(Reply::Failed).write(&mut *host.channel.borrow_mut())?;
    }
}

/// The worker's end of its channel.
struct Host {
    channel: RefCell<os::Channel>,
    relayed: mpsc::Receiver<Floats>,
}

impl Host {
    /// Fails with [`Failure::Interrupted`] once no more replies are wanted.
    fn tell(&self, reply: Reply) -> Result<(), Failure> {
        let wanted = reply.write(&mut *self.channel.borrow_mut()).is_ok() && !CANCELLED.load(Ordering::Relaxed);
        if wanted { Ok(()) } else { Err(Failure::Interrupted) }
    }

    /// Has a peer run a leg. If that fails, the host ends this worker.
    fn relay(&self, peer: usize, leg: Leg) -> anyhow::Result<Vec<f32>> {
        Reply::Relay(peer, leg).write(&mut *self.channel.borrow_mut())?;
        Ok(self.relayed.recv()?.0)
    }
}

/// What has been loaded so far, in the order of the requests.
#[derive(Default)]
struct Worker {
    driver: Option<Driver>,
    ordinal: u32,
    variant: Option<Variant>,
    /// A leader has the first, and a peer the second.
    scheduler: Option<Scheduler<Box<dyn Backend>>>,
    part: Option<Part>,
    compiler: Compiler,
}

const IN_ORDER: &str = "the host sends its requests in order";

impl Worker {
    fn answer(&mut self, request: Request, host: &Rc<Host>) -> Result<Reply, Failure> {
        let outcome = match request {
            Request::StartDriver { library } => {
                let driver = self.driver.insert(Driver::load(&library)?);
                host.tell(Reply::Driver(driver.summary()))?;
                return driver.start().map(Reply::Cards);
            }
            Request::Describe { ordinal } => return self.driver().describe(ordinal).map(Reply::Card),
            Request::LoadVariant { library, card } => self.attach(&library, card),
            Request::SelfTest { case, threads } => case.run(self.variant(), self.gpu(), threads),
            Request::Unload => {
                (self.scheduler, self.part) = (None, None);
                return self.driver.as_ref().map(|driver| driver.room(self.ordinal)).transpose().map(Reply::Room);
            }
            Request::Measure(load) => {
                let footprint = load.with_options(self.gpu(), |options| self.variant().footprint(options));
                return Ok(Reply::Footprint(footprint?));
            }
            Request::OpenModel { load, outline, helper, role } => self.open(&load, outline, helper, role, host),
            Request::Leg(leg) => {
                return self.part.as_mut().expect(IN_ORDER).advance(leg).map(Floats).map(Reply::Stream);
            }
            Request::Settle => Ok(()),
            Request::Logits { tokens, from, step } => {
                self.scheduler().logits(&tokens, from, step, |rows| host.tell(Reply::Logits(Floats(rows.to_vec()))))
            }
            Request::Cancel | Request::Spellings(_) | Request::Orders(_) | Request::Relayed(_) => {
                unreachable!("these have no answer")
            }
        };
        match outcome {
            Ok(()) | Err(Failure::Interrupted) => Ok(Reply::Done),
            Err(failure) => Err(failure),
        }
    }

    fn attach(&mut self, library: &OsStr, card: Option<(String, u32)>) -> Result<(), Failure> {
        if let Some((uuid, last_seen)) = card {
            self.ordinal = self.driver().attach(&uuid, last_seen)?;
        }
        self.variant = Some(load_variant(library)?);
        Ok(())
    }

    fn open(
        &mut self,
        load: &Load,
        outline: Outline,
        helper: Option<Helper>,
        role: Role,
        host: &Rc<Host>,
    ) -> Result<(), Failure> {
        let own = load.with_options(self.gpu(), |options| self.variant().open(options))?;
        let helper = helper.map(|it| load_variant(&it.library).map(|cpu| (cpu, it.streaming_tokens))).transpose()?;
        let Role::Leader { peers, on_gpu } = role else {
            self.part = Some(Part::new(load, own, helper)?);
            return Ok(());
        };
        let backend: Box<dyn Backend> = if peers == 0 && helper.is_none() {
            Box::new(own)
        } else {
            let (part, host) = (Part::new(load, own, helper)?, host.clone());
            let (width, chunk_tokens) = (outline.width, load.assignment.chunk_tokens as usize);
            let split = Split {
                part,
                peers,
                relay: move |peer, leg| host.relay(peer, leg),
                width,
                chunk_tokens,
                forks: Vec::new(),
            };
            Box::new(load.with_options(None, |options| split.into_engine(outline, options)))
        };
        self.scheduler = Some(Scheduler::new(backend, load.assignment.sequences as usize, outline.rewind, on_gpu));
        Ok(())
    }

    fn variant(&self) -> Variant {
        self.variant.expect(IN_ORDER)
    }

    fn gpu(&self) -> Option<Gpu<'_>> {
        self.driver.as_ref().map(|driver| Gpu { driver: &driver.file, ordinal: self.ordinal })
    }

    fn driver(&self) -> &Driver {
        self.driver.as_ref().expect(IN_ORDER)
    }

    fn scheduler(&mut self) -> &mut Scheduler<Box<dyn Backend>> {
        self.scheduler.as_mut().expect(IN_ORDER)
    }
}

fn load_variant(library: &OsStr) -> Result<Variant, Failure> {
    // SAFETY: the host has checked the file against the manifest, and chose it for this machine.
    unsafe { Variant::load(library.as_ref()) }.map_err(|error| Failure::Library(error.message))
}
