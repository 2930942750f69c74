//! Which of the level's products a session has run, so that smoke runs can prove that they miss none.

use std::collections::HashMap;

use kiln_abi::KernelUse;
use kiln_gguf::Format;

use crate::kernels::Dots;
use crate::multiplier::Route;

pub struct Coverage {
    dots: Dots,
    /// By format, and by whether the product went through a panel.
    launches: HashMap<(Format, bool), u64>,
}

impl Coverage {
    pub fn new(dots: Dots) -> Self {
        Self { dots, launches: HashMap::new() }
    }

    pub fn record(&mut self, format: Format, routes: &[Route]) {
        let kernel = self.dots.product(format);
        for route in routes {
            *self.launches.entry((format, kernel.uses_panel(route.inputs.len()))).or_default() += 1;
        }
    }

    /// A floating-point format has one kernel. A quantised one has two for each choice of [`Dots`].
    pub fn kernels(&self) -> Vec<KernelUse> {
        let kernel = |module: &str, chosen: bool, format: Format, panel: bool| KernelUse {
            module: module.into(),
            name: format!("{format}{}", if panel { "_panel" } else { "" }),
            launches: self.launches.get(&(format, panel)).filter(|_| chosen).copied().unwrap_or(0),
        };
        let mut kernels = Vec::new();
        for &format in Format::ALL {
            if format.block_values() == 1 {
                kernels.push(kernel("float", true, format, false));
                continue;
            }
            for Dots { name, .. } in Dots::ALL {
                kernels.extend([false, true].map(|panel| kernel(name, *name == self.dots.name, format, panel)));
            }
        }
        kernels
    }
}
