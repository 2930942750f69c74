//! A placement in words and figures: a line for every run, and a table for `kiln doctor`.

use std::fmt;

use kiln_abi::Footprint;
use serde::Serialize;

use super::{Anatomy, Part, Placement, Site};

/// Where a model is, or would be.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Summary {
    pub context: usize,
    pub sequences: usize,
    /// The cards in the order of their layers, and then the CPU.
    pub devices: Vec<Duty>,
}

/// What one device does for a model, and the memory that it takes there.
#[derive(Clone, Debug, Serialize)]
pub struct Duty {
    pub device: String,
    pub variant: String,
    /// In words.
    pub runs: String,
    pub weight_bytes: u64,
    pub cache_bytes: u64,
    pub scratch_bytes: u64,
    /// The most that the three together might have taken.
    pub budget_bytes: u64,
    /// Of host memory, for routed experts.
    pub pinned_bytes: u64,
    /// How many layers have their routed experts there, and how many of each layer's the card keeps.
    pub paged_layers: usize,
    pub cached_experts: u32,
}

impl Summary {
    /// `names` gives a device's name and its variant. `helper` is the CPU and its budget.
    pub(crate) fn of(
        placement: &Placement,
        anatomy: &Anatomy,
        helper: Option<(usize, u64)>,
        names: impl Fn(usize) -> (String, String),
    ) -> Self {
        let duty = |device, runs, footprints: &[Footprint], budget_bytes| {
            let (sum, (device, variant)) = (|of: fn(&Footprint) -> u64| footprints.iter().map(of).sum(), names(device));
            Duty {
                device,
                variant,
                runs,
                weight_bytes: sum(|footprint| footprint.weights),
                cache_bytes: sum(|footprint| footprint.caches),
                scratch_bytes: sum(|footprint| footprint.scratch),
                budget_bytes,
                pinned_bytes: sum(|footprint| footprint.pinned),
                paged_layers: 0,
                cached_experts: 0,
            }
        };
        let of_part = |Part { budget, assignment, footprint, .. }: &Part| Duty {
            paged_layers: assignment.sites.iter().filter(|&&site| site == Site::Paged).count(),
            cached_experts: assignment.expert_slots,
            ..duty(
                budget.device,
                layers(anatomy, |step| assignment.sites[step] == Site::Own),
                &[*footprint],
                budget.bytes,
            )
        };
        let mut devices: Vec<_> = placement.0.iter().map(of_part).collect();
        if let Some((cpu, budget)) = helper.filter(|_| placement.helped_steps() > 0) {
            let footprints: Vec<_> = placement.0.iter().map(|part| part.helper_footprint).collect();
            devices.push(duty(cpu, help(placement, anatomy), &footprints, budget));
        }
        Self { context: placement.context(), sequences: placement.leader().assignment.sequences as usize, devices }
    }

    /// Whether one device holds all of the model.
    pub fn is_whole(&self) -> bool {
        matches!(self.devices[..], [Duty { paged_layers: 0, .. }])
    }

    /// Where everything is, in a line.
    pub fn line(&self) -> String {
        let clause = |duty: &Duty| format!("{} on {} for {}{}", duty.variant, duty.device, duty.runs, duty.paging());
        format!("{}, context {}", self.devices.iter().map(clause).collect::<Vec<_>>().join("; "), self.context)
    }
}

impl Duty {
    fn paging(&self) -> String {
        let Self { paged_layers, cached_experts, .. } = *self;
        let layers = counted(paged_layers, "layer");
        let text = format!(", with the routed experts of {layers} in host memory ({cached_experts} of each cached)");
        if paged_layers == 0 { String::new() } else { text }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "Plan     context {}, {}", self.context, counted(self.sequences, "sequence"))?;
        for duty in &self.devices {
            let &Duty { weight_bytes, cache_bytes, scratch_bytes, budget_bytes, pinned_bytes, .. } = duty;
            let [weights, caches, scratch, total, budget, pinned] = [
                weight_bytes,
                cache_bytes,
                scratch_bytes,
                weight_bytes + cache_bytes + scratch_bytes,
                budget_bytes,
                pinned_bytes,
            ]
            .map(mib);
            writeln!(f, "         {} on {} runs {}{}", duty.variant, duty.device, duty.runs, duty.paging())?;
            writeln!(
                f,
                "           weights {weights} + caches {caches} + scratch {scratch} = {total} of {budget} MiB"
            )?;
            if pinned_bytes > 0 {
                writeln!(f, "           and {pinned} MiB of pinned host memory")?;
            }
        }
        Ok(())
    }
}

pub(crate) fn mib(bytes: u64) -> String {
    let mib = bytes as f64 / f64::from(1 << 20);
    format!("{mib:.*}", usize::from(mib < 100.0))
}

/// The layers whose first step `is_here`, and the output if that is.
fn layers(anatomy: &Anatomy, is_here: impl Fn(usize) -> bool) -> String {
    let output = anatomy.layers.len() - 1;
    let here: Vec<_> = (0..output).filter(|&layer| is_here(anatomy.layers[layer])).collect();
    let run = |run: &[usize]| match *run {
        _ if run.len() == output => "all layers".into(),
        [first, .., last] => format!("layers {first} to {last}"),
        _ => format!("layer {}", run[0]),
    };
    let mut runs: Vec<_> = here.chunk_by(|a, b| a + 1 == *b).map(run).collect();
    runs.extend(is_here(anatomy.layers[output]).then(|| "the output".into()));
    runs.join(" and ")
}

/// What the CPU runs beside the cards.
fn help(placement: &Placement, anatomy: &Anatomy) -> String {
    let is_helped = |step: usize| placement.0.iter().any(|part| part.assignment.sites[step].needs_helper());
    let first_of_layer = |step| anatomy.layers[anatomy.layers.partition_point(|&first| first <= step) - 1];
    let alone = anatomy.networks.iter().filter(|&&step| is_helped(step) && !is_helped(first_of_layer(step))).count();
    let kind = if anatomy.mixtures.is_empty() { "feed-forward networks" } else { "experts" };
    let streamed = if placement.count(Site::Streamed) > 0 { ", which prefill streams to the GPU" } else { "" };
    let networks = (alone > 0).then(|| format!("the {kind} of {}{streamed}", counted(alone, "layer")));
    let whole = Some(layers(anatomy, is_helped)).filter(|text| !text.is_empty());
    whole.into_iter().chain(networks).collect::<Vec<_>>().join(" and ")
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
