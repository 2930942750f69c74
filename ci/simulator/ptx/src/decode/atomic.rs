//! Atomics, fences, and the order between dependent launches.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, bail};

use super::Decoder;
use super::operands::Address;
use super::rounding::{Finish, decode_float, flush};
use crate::memory::{Addresses, Kind, Request, Route};
use crate::run::{Context, Place, lanes};
use crate::syntax::Type;

/// What an access promises to other threads.
#[derive(Clone, Copy)]
pub struct Ordering {
    /// Atomic or volatile. Any such read acquires, and any such write releases what a fence before it covers.
    pub strong: bool,
    /// Whether it is its own fence, and whether that reaches beyond the block.
    fence: Option<bool>,
}

/// The new value from the old one and the operands.
type Update = Box<dyn Fn(u64, u64, u64) -> u64 + Send + Sync>;

impl Decoder<'_> {
    pub(super) fn ordering(&mut self) -> Ordering {
        let semantics = self.choice(&["weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc"]);
        let beyond_block =
            self.choice(&["cta", "cluster", "gpu", "gl", "sys"]).is_none_or(|scope| !scope.starts_with('c'));
        let releases = matches!(semantics, Some("release" | "acq_rel"));
        Ordering { strong: semantics.is_some_and(|word| word != "weak"), fence: releases.then_some(beyond_block) }
    }

    pub(super) fn fence(&mut self) -> Result<()> {
        let beyond_block = !self.modifiers.contains(&"cta");
        self.ordering();
        if self.flag("proxy") {
            self.needs(90)?;
            self.required(&["async"])?;
            self.route();
            self.run(|Context { warp, .. }| {
                warp.clock.proxy_fence(warp.index);
                Ok(())
            });
        } else if !self.flag("mbarrier_init") {
            self.run(move |Context { warp, .. }| {
                warp.clock.fence(warp.index, beyond_block);
                Ok(())
            });
        }
        Ok(())
    }

    pub(super) fn grid_dependency(&mut self) -> Result<()> {
        self.needs(90)?;
        let waits = self.required(&["wait", "launch_dependents"])? == "wait";
        self.run(move |Context { warp, grid, .. }| {
            if waits {
                warp.clock.horizon = grid.first_serial;
            } else if warp.clock.horizon < grid.first_serial {
                grid.passes_on_overlap.store(true, Relaxed);
            }
            Ok(())
        });
        Ok(())
    }

    pub(super) fn atomic(&mut self, returns: bool) -> Result<()> {
        let (route, ordering, ty) = (self.route(), self.ordering(), self.ty()?);
        self.cache_hints();
        self.flag("noftz");
        let name = self.required(&["add", "and", "or", "xor", "min", "max", "inc", "dec", "exch", "cas"])?;
        let number = move |bits| ty.integer(bits);
        let float_sum = move |old, b| {
            let finish = Finish { flushes: ty == Type::F32, ..Finish::PLAIN };
            let [old, b] = [old, b].map(|bits| flush(ty, decode_float(ty, bits), finish.flushes));
            finish.apply(ty, old + b, 0.0)
        };
        let update: Update = match (name, ty) {
            ("add", Type::F16x2 | Type::BF16x2) => {
                Box::new(move |old, b, _| float_sum(old, b) | float_sum(old >> 16, b >> 16) << 16)
            }
            ("add", _) if !ty.is_integer() => Box::new(move |old, b, _| float_sum(old, b)),
            _ if !ty.is_integer() => bail!("it is simulated only for integers"),
            ("add", _) => Box::new(|old, b, _| old.wrapping_add(b)),
            ("and", _) => Box::new(|old, b, _| old & b),
            ("or", _) => Box::new(|old, b, _| old | b),
            ("xor", _) => Box::new(|old, b, _| old ^ b),
            ("min", _) => Box::new(move |old, b, _| number(old).min(number(b)) as u64),
            ("max", _) => Box::new(move |old, b, _| number(old).max(number(b)) as u64),
            ("inc", _) => Box::new(move |old, b, _| if number(old) >= number(b) { 0 } else { old + 1 }),
            ("dec", _) => Box::new(move |old, b, _| if old == 0 || number(old) > number(b) { b } else { old - 1 }),
            ("exch", _) => Box::new(|_, b, _| b),
            _ => Box::new(move |old, b, c| if number(old) == number(b) { c } else { old }),
        };
        let first = usize::from(returns);
        let atomic = Atomic {
            target: if returns { self.target(0)? } else { Place::SINK },
            address: self.address(first, route)?,
            operands: [self.source(first + 1)?, if name == "cas" { self.source(first + 2)? } else { Place::SINK }],
            reading: if name == "exch" { Kind::Copy } else { Kind::Read },
            returns,
            ordering,
            update,
        };
        match ty.bytes() {
            2 => self.update::<2>(atomic),
            4 => self.update::<4>(atomic),
            _ => self.update::<8>(atomic),
        }
        Ok(())
    }

    fn update<const BYTES: usize>(&mut self, atomic: Atomic) {
        self.run(move |context| {
            let addresses = atomic.address.get(&context.registers);
            let [b, c] = atomic.operands.map(|operand| context.registers.get::<u64>(operand));
            let (mut olds, mut staged) = ([0u64; 32], [[0; BYTES]; 32]);
            let _atomicity = context.grid.atomicity.lock().unwrap();
            let mut request = Request { strong: true, ..Request::new(atomic.address.route, atomic.reading, 0) };
            for lane in lanes(context.registers.mask) {
                request.mask = 1 << lane;
                context.access(request, &addresses, &mut staged)?;
                olds[lane] = staged[lane].iter().rfold(0, |high, &byte| high << 8 | u64::from(byte));
                let new = (atomic.update)(olds[lane], b[lane], c[lane]).to_le_bytes();
                context.block.progressed |= staged[lane] != new[..BYTES];
                staged[lane].copy_from_slice(&new[..BYTES]);
                context.access(Request { kind: Kind::Write, ..request }, &addresses, &mut staged)?;
            }
            // A reduction returns nothing, and so acquires nothing.
            for kind in atomic.returns.then_some(Kind::Read).into_iter().chain([Kind::Write]) {
                context.order(Request { kind, mask: context.registers.mask, ..request }, atomic.ordering, &addresses);
            }
            context.registers.set(atomic.target, olds);
            Ok(())
        });
    }
}

struct Atomic {
    target: Place,
    address: Address,
    operands: [Place; 2],
    reading: Kind,
    returns: bool,
    ordering: Ordering,
    update: Update,
}

impl Context<'_> {
    /// Acquires or releases on each location of a strong access.
    pub(super) fn order(&mut self, request: Request, ordering: Ordering, addresses: &Addresses) {
        let (warp, serial) = (&mut *self.warp, self.block.serial);
        if let Some(beyond_block) = ordering.fence {
            warp.clock.fence(warp.index, beyond_block);
        }
        let mut releases = self.grid.releases.lock().unwrap();
        for address in lanes(request.mask).map(|lane| addresses[lane]) {
            let is_shared = request.route == Route::Shared || Route::of(address) == Route::Shared;
            let location = if is_shared { (u64::from(address as u32), serial) } else { (address, 0) };
            if request.kind == Kind::Write {
                releases.release(location, serial, warp.index, &mut warp.clock);
            } else {
                releases.acquire(location, &mut warp.clock);
                warp.polled = true;
            }
        }
    }
}
