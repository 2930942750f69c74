//! Which of the level's products a session has run, so that smoke runs can prove that they miss none.

use std::collections::HashMap;

use kiln_abi::KernelUse;
use kiln_gguf::Format;

use crate::kernels::{Dots, Path, Product};
use crate::multiplier::Route;

pub struct Coverage {
    dots: Dots,
    launches: HashMap<(Format, Path), u64>,
}

impl Coverage {
    pub fn new(dots: Dots) -> Self {
        Self { dots, launches: HashMap::new() }
    }

    pub fn record(&mut self, format: Format, product: &dyn Product, routes: &[Route]) {
        for route in routes {
            *self.launches.entry((format, product.path(route.inputs.len()))).or_default() += 1;
        }
    }

    /// Each path of each format. All but those in `f32` are compiled once for each choice of [`Dots`].
    pub fn kernels(&self) -> Vec<KernelUse> {
        let mut kernels = Vec::new();
        for (&format, dots) in Format::ALL.iter().flat_map(|format| Dots::ALL.iter().map(move |dots| (format, dots))) {
            let chosen = dots.name == self.dots.name;
            for path in dots.paths(format).into_iter().filter(|&path| chosen || path != Path::Float) {
                let (module, suffix) = match path {
                    Path::Float => ("float", ""),
                    Path::Stream => (dots.name, ""),
                    Path::Panel => (dots.name, "_panel"),
                    Path::Fixed => (dots.name, "_fixed"),
                };
                let launches = self.launches.get(&(format, path)).filter(|_| chosen).copied().unwrap_or(0);
                kernels.push(KernelUse { module: module.into(), name: format!("{format}{suffix}"), launches });
            }
        }
        kernels
    }
}
