//! The machine that this process plays, and which of its cards are visible.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, MutexGuard, OnceLock};
use std::time::Duration;
use std::{env, thread};

use anyhow::Context;
use kiln_machines::{Init, Machine, Version};

use crate::card::Card;
use crate::status::{Error, Result};

static MACHINE: LazyLock<Result<(kiln_machines::Driver, Vec<kiln_machines::Gpu>)>> = LazyLock::new(|| {
    let read = || {
        let machine = Machine::read(env::var_os("KILN_SIM_MACHINE").context("KILN_SIM_MACHINE is not set")?.as_ref())?;
        anyhow::Ok((machine.driver.context("the machine has no driver")?, machine.gpus))
    };
    read().map_err(|error| Error::UNKNOWN.because(error))
});

/// The visible cards, once `cuInit` has been called.
static CARDS: OnceLock<Result<Vec<Mutex<Card>>>> = OnceLock::new();

thread_local! {
    /// The card whose context is current.
    pub static CURRENT: Cell<Option<i32>> = const { Cell::new(None) };
}

pub fn profile() -> Result<&'static kiln_machines::Driver> {
    MACHINE.as_ref().map(|(driver, _)| driver).map_err(|error| *error)
}

pub fn require(version: Version, what: &str) -> Result {
    match profile()?.cuda {
        played if played >= version => Ok(()),
        played => Err(Error::CALL_REQUIRES_NEWER_DRIVER.because(format!("{what} needs CUDA {version}, not {played}"))),
    }
}

pub fn initialise() -> Result {
    CARDS.get_or_init(start);
    cards().map(drop)
}

fn start() -> Result<Vec<Mutex<Card>>> {
    let (driver, gpus) = MACHINE.as_ref().map_err(|error| *error)?;
    thread::sleep(Duration::try_from_secs_f64(driver.init_seconds).unwrap_or_default());
    match driver.init {
        Init::Ok => {}
        Init::Hang => hang(),
        Init::Crash => crash(),
        Init::Error(code) => return Err(Error(code)),
    }
    let cards: Vec<Card> = gpus.iter().enumerate().map(|(slot, gpu)| Card::new(gpu, slot)).collect();
    let names: Vec<String> = cards.iter().map(Card::uuid_text).collect();
    let order =
        env::var("CUDA_VISIBLE_DEVICES").map_or(Ok((0..cards.len()).collect()), |list| visible(&list, &names))?;
    let mut cards: HashMap<usize, Card> = cards.into_iter().enumerate().collect();
    let cards: Vec<_> = order.iter().filter_map(|slot| cards.remove(slot)).map(Mutex::new).collect();
    if cards.is_empty() { Err(Error::NO_DEVICE) } else { Ok(cards) }
}

/// The cards that a list of indices or UUID prefixes names, up to its first invalid entry.
fn visible(list: &str, uuids: &[String]) -> Result<Vec<usize>> {
    let find = |entry: &str| {
        let mut matches = (0..uuids.len()).filter(|&slot| entry.starts_with("GPU-") && uuids[slot].starts_with(entry));
        entry.parse().ok().filter(|&slot| slot < uuids.len()).or(matches.next().filter(|_| matches.next().is_none()))
    };
    let slots: Vec<usize> = list.split(',').map(str::trim).map_while(find).collect();
    let repeats = (0..slots.len()).any(|index| slots[..index].contains(&slots[index]));
    if repeats { Err(Error::INVALID_DEVICE) } else { Ok(slots) }
}

pub fn cards() -> Result<&'static [Mutex<Card>]> {
    CARDS.get().ok_or(Error::NOT_INITIALIZED)?.as_deref().map_err(|error| *error)
}

pub fn card(ordinal: i32) -> Result<MutexGuard<'static, Card>> {
    Ok(cards()?.get(ordinal as usize).ok_or(Error::INVALID_DEVICE)?.lock().unwrap())
}

/// The card of the current context, unless a fault has poisoned it.
pub fn current() -> Result<MutexGuard<'static, Card>> {
    cards()?;
    let card = card(CURRENT.get().ok_or(Error::INVALID_CONTEXT)?)?;
    card.poison.or((card.retained == 0).then_some(Error::INVALID_CONTEXT)).map_or(Ok(card), Err)
}

pub fn hang() -> ! {
    loop {
        thread::park();
    }
}

#[cfg(windows)]
pub fn crash() -> ! {
    std::process::abort()
}

#[cfg(unix)]
pub fn crash() -> ! {
    // SAFETY: ending the process is the point. The default action replaces the handler of Rust's runtime.
    unsafe {
        libc::prctl(libc::PR_SET_DUMPABLE, 0);
        libc::signal(libc::SIGSEGV, libc::SIG_DFL);
        libc::raise(libc::SIGSEGV);
    }
    std::process::abort()
}
