//! The host's hold on one worker process. No wait here is without an end, and dropping the link ends the worker.

use std::io::{BufReader, ErrorKind};
use std::net::Shutdown;
use std::process::{Child, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use crate::failure::Failure;
use crate::notice::Notice;
use crate::probe::NEVER;
use crate::protocol::{Leg, Message, Reply, Request};
use crate::settings::Settings;
use crate::{os, worker};

/// Waits are counted in ticks, not by the clock, so that time spent suspended makes no worker late.
const TICK: Duration = Duration::from_millis(50);
/// How often a silent worker is checked for work.
const TICKS_PER_CHECK: u32 = 10;
/// After this long the user hears what is being waited for.
const QUIET: Duration = Duration::from_secs(3);
/// How long a killed worker gets to go. One that is stuck in the kernel is left behind.
const REAPING: Duration = Duration::from_secs(3);

pub struct Link {
    process: Child,
    channel: os::Channel,
    replies: Receiver<Reply>,
    /// Whether the last request has yet to end.
    pending: bool,
    /// Whether the worker has been sent the vocabulary's spellings.
    pub can_spell: bool,
    /// The longest that the worker has taken over a step.
    pub slowest_step: Duration,
    /// The workers that have the parts of a model before this one's, each with the index of its device.
    pub peers: Vec<(usize, Link)>,
}

/// How one wait has gone so far.
#[derive(Default)]
pub struct Watch {
    ticks: u32,
    stalled: Duration,
    effort: Option<os::Effort>,
    announced: bool,
}

/// The terms of one wait for a reply.
pub struct Wait<'a> {
    /// What is being waited for, in words.
    pub what: String,
    pub timeout: Duration,
    /// For how long a worker that computes or reads is not on the clock.
    pub grace: Duration,
    /// Whether only reading counts as work, since a worker that merely computes is spinning on a hung card.
    pub must_read: bool,
    /// Whether to tell the user about a long wait even while the worker is at work.
    pub announce: bool,
    pub interrupt: &'a AtomicBool,
    pub notify: &'a (dyn Fn(Notice) + Sync),
}

impl Link {
    pub fn spawn(settings: &Settings) -> Result<Self, Failure> {
        let spawn = || -> std::io::Result<Self> {
            let (process, channel) = os::spawn_worker(&settings.launcher, worker::ARGUMENT)?;
            // Bounded, so that a worker cannot pile up logits faster than they are taken.
            let (sender, replies) = mpsc::sync_channel(2);
            let link = Self {
                process,
                channel,
                replies,
                pending: false,
                can_spell: false,
                slowest_step: Duration::ZERO,
                peers: Vec::new(),
            };
            link.channel.set_write_timeout(Some(settings.timeout))?;
            let mut incoming = BufReader::new(link.channel.try_clone()?);
            let relay = move || while Reply::read(&mut incoming).is_ok_and(|reply| sender.send(reply).is_ok()) {};
            thread::Builder::new().spawn(relay)?;
            Ok(link)
        };
        spawn().map_err(|error| Failure::Invalid(format!("cannot start a worker process: {error}")))
    }

    /// Sends a request and waits for the reply that ends it.
    pub fn call(&mut self, request: Request, wait: &Wait) -> Result<Reply, Failure> {
        self.send(request, wait)?;
        loop {
            let reply = self.receive(wait)?;
            if reply.ends_request() {
                return Ok(reply);
            }
        }
    }

    /// Sends a request, once what is left of a cancelled one has been skipped.
    pub fn send(&mut self, request: Request, wait: &Wait) -> Result<(), Failure> {
        while self.pending {
            self.receive(wait)?;
        }
        self.pending = true;
        self.post(request, wait)
    }

    /// Sends a message that no reply ends.
    pub fn post(&mut self, request: Request, wait: &Wait) -> Result<(), Failure> {
        request.write(&mut self.channel).map_err(|error| match error.kind() {
            ErrorKind::WouldBlock | ErrorKind::TimedOut => Failure::Hung(wait.timeout),
            _ => self.obituary(),
        })
    }

    /// Ends the request in progress, if there is one, without waiting for the worker to notice.
    pub fn cancel(&mut self) {
        if self.pending {
            // A worker that cannot hear this is found out by the next request.
            _ = Request::Cancel.write(&mut self.channel);
        }
    }

    pub fn receive(&mut self, wait: &Wait) -> Result<Reply, Failure> {
        let mut watch = Watch::default();
        while !wait.interrupt.load(Ordering::Relaxed) {
            if let Some(reply) = self.poll(wait, &mut watch)? {
                return Ok(reply);
            }
        }
        Err(Failure::Interrupted)
    }

    /// Waits for a reply, but for no more than a tick.
    pub fn poll(&mut self, wait: &Wait, watch: &mut Watch) -> Result<Option<Reply>, Failure> {
        match self.replies.recv_timeout(TICK) {
            Ok(Reply::Relay(peer, leg)) => return self.relay(peer, leg, wait).map(|()| None),
            Ok(reply) => {
                self.pending &= !reply.ends_request();
                return if let Reply::Failed(failure) = reply { Err(failure) } else { Ok(Some(reply)) };
            }
            Err(RecvTimeoutError::Disconnected) => return Err(self.obituary()),
            Err(RecvTimeoutError::Timeout) => watch.ticks += 1,
        }
        let Watch { ticks, stalled, effort, announced } = watch;
        let waited = TICK * *ticks;
        *stalled += TICK;
        if *ticks % TICKS_PER_CHECK == 0 && waited <= wait.grace {
            let now = os::effort(&self.process);
            if effort.replace(now).is_none_or(|before| has_worked(before, now, wait.must_read)) {
                *stalled = Duration::ZERO;
            }
        }
        if *stalled >= wait.timeout {
            return Err(Failure::Hung(if waited > wait.grace { waited } else { *stalled }));
        }
        if !*announced && (*stalled >= QUIET || (wait.announce && waited >= QUIET)) {
            *announced = true;
            let limit = (*stalled >= QUIET).then_some(wait.timeout);
            (wait.notify)(Notice::Waiting { what: wait.what.clone(), limit });
        }
        Ok(None)
    }

    /// Has a peer run a leg for this worker. The peer is on the clock meanwhile, and answers for what goes wrong.
    fn relay(&mut self, peer: usize, leg: Leg, wait: &Wait) -> Result<(), Failure> {
        let (device, link) = &mut self.peers[peer];
        let wait = Wait { what: wait.what.clone(), interrupt: &NEVER, ..*wait };
        match link.call(Request::Leg(leg), &wait).map_err(|failure| failure.of(*device))? {
            Reply::Stream(stream) => self.post(Request::Relayed(stream), &wait),
            _ => unreachable!("a leg has one reply"),
        }
    }

    /// How a worker that has closed its channel ended.
    fn obituary(&mut self) -> Failure {
        Failure::Died(self.reap().map_or_else(|| "it has yet to exit".into(), |status| status.to_string()))
    }

    fn reap(&mut self) -> Option<ExitStatus> {
        let start = Instant::now();
        loop {
            match self.process.try_wait() {
                Ok(None) if start.elapsed() < REAPING => thread::sleep(Duration::from_micros(500)),
                status => return status.ok().flatten(),
            }
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        _ = self.channel.shutdown(Shutdown::Both);
        _ = self.process.kill();
        self.reap();
    }
}

/// A driver's own threads use a little time even in a hang, so a little does not count. Every worker has read its
/// libraries, so a count of no bytes comes from a system that does not count them.
fn has_worked(before: os::Effort, now: os::Effort, must_read: bool) -> bool {
    let computed = now.cpu >= before.cpu + Duration::from_millis(20);
    now.bytes_read >= before.bytes_read + (64 << 10) || (computed && (!must_read || now.bytes_read == 0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spinning_is_no_progress_where_reading_is_due() {
        let effort = |seconds, bytes_read| os::Effort { cpu: Duration::from_secs(seconds), bytes_read };
        assert!(has_worked(effort(1, 900), effort(2, 900), false));
        assert!(!has_worked(effort(1, 900), effort(2, 900), true));
        assert!(has_worked(effort(1, 900), effort(1, 1 << 20), true));
        assert!(has_worked(effort(1, 0), effort(2, 0), true), "reads are not counted here");
        assert!(!has_worked(effort(1, 0), effort(1, 0), true));
    }
}
