//! The contexts that are worth trying.

/// A default context is no longer than this until a request needs more.
const AMPLE: usize = 32_768;
/// Rather than go below this, the model is split.
const TIGHT: usize = 2048;
/// A split model gets less only if it fits no other way.
const MODEST: usize = 4096;
const LEAST: usize = 512;

#[derive(Clone, Copy, Debug)]
pub struct Contexts {
    most: u32,
    needed: u32,
}

impl Contexts {
    pub fn exactly(context: u32) -> Self {
        Self { most: context, needed: context }
    }

    /// For `needed` tokens, or as many of them as the model was trained on.
    pub fn for_at_least(needed: usize, trained: u32) -> Self {
        let needed = needed.min(trained as usize);
        Self { most: needed.next_power_of_two().max(AMPLE).min(trained as usize) as u32, needed: needed as u32 }
    }

    /// For a model that is all on cards, longest first.
    pub(super) fn roomy(self) -> impl Iterator<Item = u32> {
        self.down_to(TIGHT)
    }

    pub(super) fn all(self) -> impl Iterator<Item = u32> {
        self.down_to(LEAST)
    }

    pub(super) fn is_modest(self, context: u32) -> bool {
        context <= self.floor(MODEST)
    }

    pub(super) fn tight(self) -> u32 {
        self.floor(TIGHT)
    }

    pub(super) fn least(self) -> u32 {
        self.floor(LEAST)
    }

    fn floor(self, tokens: usize) -> u32 {
        self.needed.max(tokens as u32).min(self.most)
    }

    fn down_to(self, tokens: usize) -> impl Iterator<Item = u32> {
        let floor = self.floor(tokens);
        std::iter::successors(Some(self.most), move |&context| (context > floor).then(|| floor.max(context / 2)))
    }
}
