//! The two ways in which tokens go through matrices, behind one set of calls.

use anyhow::{Result, bail};

pub use super::matmul::Output;
use super::matmul::{Groups, Tokens};
use super::matvec::{self, Input};
use super::stream::Floats;
use super::{Parts, Pass};
use crate::driver::Address;
use crate::model::{Norm, Post, Router, Weights};

#[derive(Clone, Copy, PartialEq)]
pub enum Lane {
    /// One token goes through matvecs, which normalise their own input and add to the residual stream themselves. So
    /// no parts are ever pending.
    Single,
    /// More go through matmuls, whose sums stay pending until the next norm adds them.
    Batch,
}

/// Which matrices of a stack of experts the tokens go through.
#[derive(Clone, Copy)]
pub enum Picks<'a> {
    /// The one token's scores are in `scratch.scores`.
    Scored(&'a Router),
    /// With this many for each token.
    Sorted(Groups, usize),
}

impl Picks<'_> {
    pub fn used(self) -> usize {
        match self {
            Self::Scored(router) => router.used,
            Self::Sorted(_, used) => used,
        }
    }
}

impl Pass<'_> {
    pub(super) fn lane_for(&self, tokens: usize) -> Result<Lane> {
        Ok(if tokens == 1 && self.matvecs_fit()? { Lane::Single } else { Lane::Batch })
    }

    /// The residual stream with `pending` added, normalised.
    pub(super) fn stream_input(&self, norm: Norm, pending: Parts) -> Result<Input> {
        self.input(self.residual(), norm, pending)
    }

    pub(super) fn input(&self, floats: Floats, norm: Norm, pending: Parts) -> Result<Input> {
        match self.lane {
            Lane::Single => Ok(Input::Normed(floats.start, norm)),
            Lane::Batch => self.normalize(floats, norm, pending),
        }
    }

    /// `weights` times each token's input. The parts that it returns count for [`Output::Parts`] alone.
    pub(super) fn multiply(&self, weights: &Weights, input: Input, output: Output) -> Result<Parts> {
        self.multiply_rows(self.tokens(), weights, input, output)
    }

    pub(super) fn multiply_rows(&self, rows: usize, weights: &Weights, input: Input, output: Output) -> Result<Parts> {
        match self.lane {
            Lane::Single => self.multiply_one(weights, input, output, None),
            Lane::Batch => self.matmul(weights, activations(input)?, Tokens::Dense(rows), output),
        }
    }

    /// As `multiply`, through a stack of experts if there are `picks`. With [`Output::Parts`], each pick has its own
    /// input, and the parts are weighed by their shares. Otherwise a token's picks share its input.
    pub(super) fn multiply_picks(
        &self,
        weights: &Weights,
        input: Input,
        output: Output,
        picks: Option<Picks>,
    ) -> Result<Parts> {
        match picks {
            None => self.multiply(weights, input, output),
            Some(Picks::Scored(router)) => self.multiply_one(weights, input, output, Some(router)),
            Some(Picks::Sorted(groups, used)) => {
                let per_input = if matches!(output, Output::Parts) { 1 } else { used };
                self.matmul(weights, activations(input)?, Tokens::Routed { groups, per_input }, output)?;
                let rows = weights.rows();
                Ok(Parts::new(self.scratch.sums, used, rows, used * rows).weighed(self.scratch.shares))
            }
        }
    }

    fn multiply_one(&self, weights: &Weights, input: Input, output: Output, router: Option<&Router>) -> Result<Parts> {
        let output = match output {
            Output::Store(sums) => matvec::Output::Store(sums),
            Output::Parts => matvec::Output::Store(self.scratch.sums),
            Output::PartsOrStream => {
                return self.matvec(weights, input, matvec::Output::Add, router).map(|()| Parts::NONE);
            }
            Output::Gated(activations, stride, activation) => matvec::Output::Gated(activations, stride, activation),
        };
        self.matvec(weights, input, output, router)?;
        Ok(Parts::new(self.scratch.sums, 1, 0, weights.rows()))
    }

    /// A block's last product, whose result goes to the residual stream. Returns what is left pending.
    pub(super) fn conclude(
        &self,
        weights: &Weights,
        input: Input,
        picks: Option<Picks>,
        post: Option<Post>,
    ) -> Result<Parts> {
        if post.is_none() && !matches!(picks, Some(Picks::Sorted(..))) {
            return self.multiply_picks(weights, input, Output::PartsOrStream, picks);
        }
        let parts = self.multiply_picks(weights, input, Output::Parts, picks)?;
        if post.is_some() { self.settle(parts, None, post) } else { Ok(parts) }
    }
}

fn activations(input: Input) -> Result<Address> {
    let Input::Ready(activations) = input else { bail!("a matmul takes only activations") };
    Ok(activations)
}
