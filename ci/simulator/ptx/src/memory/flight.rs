//! Asynchronous accesses to shared memory that have begun and not ended.
//!
//! The bytes of a copy move when it begins, but any access to them before it lands is a race. That is the same as
//! landing as late as allowed, and gives a message in place of a wrong number.

use super::{Addresses, Kind, Request, Route};
use crate::fault::Outcome;
use crate::run::{Context, Lanes, has, mask_of, per_lane};

/// One access by up to 32 lanes.
#[derive(Clone)]
pub struct InFlight {
    pub addresses: Lanes,
    pub mask: u32,
    /// For each lane: 4, 8 or 16.
    pub bytes: usize,
    pub step: u32,
}

impl Context<'_> {
    /// Makes the access once more, at its end.
    pub fn finish(&mut self, access: &InFlight, kind: Kind, agent: Option<(u16, u32)>) -> Outcome {
        let request = Request { agent, ..Request::new(Route::Shared, kind, access.mask) };
        let addresses: Addresses = per_lane!(lane => access.addresses[lane].into());
        let step = std::mem::replace(&mut self.step, access.step);
        match access.bytes {
            4 => self.access(request, &addresses, &mut [[0; 4]; 32])?,
            8 => self.access(request, &addresses, &mut [[0; 8]; 32])?,
            _ => self.access(request, &addresses, &mut [[0; 16]; 32])?,
        }
        self.step = step;
        Ok(())
    }
}

/// A warp's `cp.async` copies. Each lane commits and waits for itself.
#[derive(Default)]
pub struct Groups {
    committed: Lanes,
    /// Each copy, with its group's number in each lane.
    copies: Vec<(InFlight, Lanes)>,
}

impl Groups {
    pub fn begin(&mut self, copy: InFlight) {
        self.copies.push((copy, self.committed));
    }

    pub fn commit(&mut self, mask: u32) {
        self.committed = per_lane!(lane => self.committed[lane] + u32::from(has(mask, lane)));
    }

    /// Takes the lanes' copies but for their `newest` groups, or with `None` even the uncommitted ones.
    pub fn take(&mut self, mask: u32, newest: Option<u32>) -> Vec<InFlight> {
        let mut taken = Vec::new();
        self.copies.retain_mut(|(copy, groups)| {
            let old = |newest| mask_of(per_lane!(lane => self.committed[lane] - groups[lane] > newest));
            let due = copy.mask & mask & newest.map_or(mask, old);
            if due != 0 {
                taken.push(InFlight { mask: due, ..copy.clone() });
            }
            copy.mask &= !due;
            copy.mask != 0
        });
        taken
    }
}
