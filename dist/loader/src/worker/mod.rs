//! The worker process: the only place where a driver or a variant is loaded. It does as it is told, and knows no
//! policy.

mod answer;
mod driver;
mod scheduler;
mod slots;

use std::io::BufReader;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::{env, thread};

use kiln_abi::{Gpu, Options, Source, Variant};

use crate::failure::Failure;
use crate::os;
use crate::protocol::{self, Reply, Request};
use answer::Compiler;
use driver::Driver;
use scheduler::Scheduler;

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
    let mut channel = os::attach_to_host()?;
    let mut incoming = BufReader::new(channel.try_clone()?);
    let (sender, requests) = mpsc::channel();
    // This thread ends the worker with its host, however the host ends and wherever the other threads are stuck.
    thread::spawn(move || {
        while let Ok(request) = protocol::read(&mut incoming) {
            let cancel = matches!(request, Request::Cancel);
            CANCELLED.store(cancel, Ordering::Relaxed);
            if !cancel {
                _ = sender.send(request);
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
            Some(request) => worker.answer(request, &mut channel),
            None => worker.scheduler().step().map(Reply::Step),
        };
        outcome.unwrap_or_else(Reply::Failed).write(&mut channel)?;
    }
}

/// Whoever takes the replies.
trait Host {
    /// Fails with [`Failure::Interrupted`] once no more are wanted.
    fn tell(&mut self, reply: Reply) -> Result<(), Failure>;
}

impl Host for os::Channel {
    fn tell(&mut self, reply: Reply) -> Result<(), Failure> {
        let wanted = reply.write(self).is_ok() && !CANCELLED.load(Ordering::Relaxed);
        if wanted { Ok(()) } else { Err(Failure::Interrupted) }
    }
}

/// What has been loaded so far, in the order of the requests.
#[derive(Default)]
struct Worker {
    driver: Option<Driver>,
    ordinal: u32,
    variant: Option<Variant>,
    scheduler: Option<Scheduler<kiln_abi::Session>>,
    compiler: Compiler,
}

const IN_ORDER: &str = "the host sends its requests in order";

impl Worker {
    fn answer(&mut self, request: Request, host: &mut impl Host) -> Result<Reply, Failure> {
        let outcome = match request {
            Request::StartDriver { library } => {
                let driver = self.driver.insert(Driver::load(&library)?);
                host.tell(Reply::Driver(driver.summary()))?;
                return driver.start().map(Reply::Cards);
            }
            Request::Describe { ordinal } => return self.driver().describe(ordinal).map(Reply::Card),
            Request::LoadVariant { library, card } => self.load(Path::new(&library), card),
            Request::SelfTest { case, threads } => case.run(self.variant.expect(IN_ORDER), self.gpu(), threads),
            Request::OpenModel { model, context, sequences, threads, rewind } => {
                self.scheduler = None;
                let model = Source::File(Path::new(&model));
                let options =
                    Options { model, context, sequences, threads, gpu: self.gpu(), share: Default::default() };
                let backend = self.variant.expect(IN_ORDER).open(&options)?;
                self.scheduler = Some(Scheduler::new(backend, sequences as usize, rewind, self.driver.is_some()));
                Ok(())
            }
            Request::Logits { tokens, from, step } => {
                self.scheduler().logits(&tokens, from, step, |rows| host.tell(Reply::Logits(rows.len(), rows.to_vec())))
            }
            Request::Cancel | Request::Spellings(_) | Request::Orders(_) => unreachable!("these have no answer"),
        };
        match outcome {
            Ok(()) | Err(Failure::Interrupted) => Ok(Reply::Done),
            Err(failure) => Err(failure),
        }
    }

    fn load(&mut self, library: &Path, card: Option<(String, u32)>) -> Result<(), Failure> {
        if let Some((uuid, last_seen)) = card {
            self.ordinal = self.driver().attach(&uuid, last_seen)?;
        }
        // SAFETY: the host has checked the file against the manifest, and chose it for this machine.
        self.variant = Some(unsafe { Variant::load(library) }.map_err(|error| Failure::Library(error.message))?);
        Ok(())
    }

    fn gpu(&self) -> Option<Gpu<'_>> {
        self.driver.as_ref().map(|driver| Gpu { driver: &driver.file, ordinal: self.ordinal })
    }

    fn driver(&self) -> &Driver {
        self.driver.as_ref().expect(IN_ORDER)
    }

    fn scheduler(&mut self) -> &mut Scheduler<kiln_abi::Session> {
        self.scheduler.as_mut().expect(IN_ORDER)
    }
}
