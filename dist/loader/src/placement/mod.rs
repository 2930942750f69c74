//! Where each step of a model goes. A [`Placement`] is plain data, and the [`Planner`] that makes it touches no device.

mod anatomy;
mod contexts;
mod planner;
mod shortfall;
mod summary;
#[cfg(test)]
mod tests;

use std::ops::Range;

use kiln_abi::{Footprint, Hold};
use serde::{Deserialize, Serialize};

pub use anatomy::Anatomy;
pub use contexts::Contexts;
pub use planner::{Budget, Budgets, Planner};
pub(crate) use summary::mib;
pub use summary::{Duty, Summary};

/// Where a step is, as one worker sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Site {
    /// With another worker.
    Elsewhere,
    /// On the worker's own device.
    Own,
    /// On its card, with the routed experts in host memory.
    Paged,
    /// With the CPU variant that helps its card. For many tokens, the card takes the weights from the file.
    Streamed,
    /// With that helper alone.
    Helper,
}

/// What one worker is to hold.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Assignment {
    /// For each step, and then for the output.
    pub sites: Vec<Site>,
    pub context: u32,
    pub sequences: u32,
    pub chunk_tokens: u32,
    pub expert_slots: u32,
}

/// Consecutive steps in one worker.
#[derive(Clone, Debug)]
pub struct Part {
    pub budget: Budget,
    pub assignment: Assignment,
    pub footprint: Footprint,
    pub helper_footprint: Footprint,
}

/// The parts of a model, in order. The last one's worker leads: it has the logits, and runs the requests.
#[derive(Clone, Debug)]
pub struct Placement(pub Vec<Part>);

impl Site {
    pub fn hold(self) -> Hold {
        match self {
            Self::Own => Hold::Whole,
            Self::Paged => Hold::Paged,
            Self::Streamed => Hold::Streamed,
            Self::Elsewhere | Self::Helper => Hold::Absent,
        }
    }

    pub fn needs_helper(self) -> bool {
        matches!(self, Self::Streamed | Self::Helper)
    }
}

impl Assignment {
    /// What the helper holds, as if it were a worker.
    pub fn of_helper(&self) -> Option<Self> {
        let sites = self.sites.iter().map(|site| if site.needs_helper() { Site::Own } else { Site::Elsewhere });
        Some(Self { sites: sites.collect(), ..*self }).filter(|helper| helper.sites.contains(&Site::Own))
    }

    /// With no steps but these.
    fn only(&self, steps: Range<usize>) -> Self {
        let site = |(step, &site)| if steps.contains(&step) { site } else { Site::Elsewhere };
        Self { sites: self.sites.iter().enumerate().map(site).collect(), ..*self }
    }
}

impl Part {
    pub fn host_bytes(&self) -> u64 {
        self.footprint.pinned + self.helper_footprint.on_device()
    }
}

impl Placement {
    pub fn leader(&self) -> &Part {
        self.0.last().expect("a model has parts")
    }

    pub fn context(&self) -> usize {
        self.leader().assignment.context as usize
    }

    /// Beside what a part takes whose own device is the CPU.
    pub fn host_bytes(&self) -> u64 {
        self.0.iter().map(Part::host_bytes).sum()
    }

    /// How many steps are at a site.
    pub fn count(&self, site: Site) -> usize {
        self.0.iter().flat_map(|part| &part.assignment.sites).filter(|&&other| other == site).count()
    }

    /// How many steps the CPU runs beside the cards.
    pub fn helped_steps(&self) -> usize {
        self.count(Site::Streamed) + self.count(Site::Helper)
    }
}
