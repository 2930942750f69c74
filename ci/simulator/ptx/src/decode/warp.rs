//! Instructions in which lanes or warps meet: barriers, shuffles and votes.

use anyhow::{Result, bail};

use super::{Action, Decoder, Meeting};
use crate::run::{Arrival, Context, Place, Predicate, Slot, has, lanes, mask_of, per_lane};
use crate::simd::specialise;

/// What a lane gets from one that takes no part. As a float it is a NaN.
const UNDEFINED: u32 = u32::MAX;

impl Decoder<'_> {
    pub(super) fn barrier(&mut self) -> Result<()> {
        self.flag("cta");
        self.flag("aligned");
        let mode = self.required(&["warp", "sync", "arrive", "red"])?;
        if mode == "warp" {
            self.required(&["sync"])?;
            let members = Some(self.source(0)?.low);
            self.push(Action::Meet { members, meeting: Meeting::WarpBarrier, operation: Box::new(|_| Ok(())) });
            return Ok(());
        }
        let (reduces, waits, operands) = (mode == "red", mode != "arrive", self.instruction.operands.len());
        let first = usize::from(reduces);
        let number = self.source(first)?;
        let count = if operands > 1 + 2 * first { Some(self.source(first + 1)?) } else { None };
        let vote = if reduces { self.predicate(operands - 1)? } else { Predicate::FALSE };
        let operation = Box::new(move |context: &mut Context| {
            let (registers, live) = (&context.registers, context.warp.live);
            let votes = ((live & registers.test(vote)).count_ones(), (live & !registers.test(vote)).count_ones());
            let arrival = Arrival { expected: count.map(|count| registers.uniform(count)), votes };
            context.arrive(registers.uniform(number), arrival, waits)
        });
        self.push(Action::Meet { members: None, meeting: Meeting::BlockBarrier, operation });
        if reduces { self.tally() } else { Ok(()) }
    }

    /// Gives the result of the vote at the barrier just passed.
    fn tally(&mut self) -> Result<()> {
        let (reduction, _) = (self.required(&["popc", "and", "or"])?, self.ty()?);
        if reduction == "popc" {
            let target = self.target(0)?;
            self.run(move |Context { registers, warp, .. }| {
                registers.set_row(target.low, [warp.votes.0; 32]);
                Ok(())
            });
        } else {
            let (target, needs_all) = (self.predicate_target(0)?, reduction == "and");
            self.run(move |Context { registers, warp, .. }| {
                let holds = if needs_all { warp.votes.1 == 0 } else { warp.votes.0 > 0 };
                registers.set_predicate(target, u32::from(holds).wrapping_neg());
                Ok(())
            });
        }
        Ok(())
    }

    /// The last operand, which names the lanes that take part.
    fn members(&mut self) -> Result<Slot> {
        self.required(&["sync"])?;
        Ok(self.source(self.instruction.operands.len() - 1)?.low)
    }

    pub(super) fn shuffle(&mut self) -> Result<()> {
        self.required(&["b32"])?;
        // Each gives the lane to read, from the own lane, the operand and the mask of a segment's fixed bits.
        match self.required(&["up", "down", "bfly", "idx"])? {
            "up" => self.shuffle_by::<true>(|lane, distance, _| lane - distance),
            "down" => self.shuffle_by::<false>(|lane, distance, _| lane + distance),
            "bfly" => self.shuffle_by::<false>(|lane, flips, _| lane ^ flips),
            _ => self.shuffle_by::<false>(|lane, index, fixed| lane & fixed | index & !fixed),
        }
    }

    fn shuffle_by<const UP: bool>(
        &mut self,
        partner: impl Fn(i32, i32, i32) -> i32 + Send + Sync + 'static,
    ) -> Result<()> {
        let (target, in_range) = (self.target(0)?, self.predicate_target(1)?);
        let ([value, operand, control], members) = (self.sources()?, self.members()?);
        let operation = specialise(
            #[inline(always)]
            move |Context { registers, .. }, _| {
                let (operands, controls) = (registers.get::<i32>(operand), registers.get::<i32>(control));
                let (values, present) = (registers.row(value.low), registers.mask);
                let fixed = per_lane!(lane => controls[lane] >> 8 & 31);
                let bounds = per_lane!(lane => lane as i32 & fixed[lane] | controls[lane] & 31 & !fixed[lane]);
                let partners = per_lane!(lane => partner(lane as i32, operands[lane] & 31, fixed[lane]));
                let valid =
                    per_lane!(lane => if UP { partners[lane] >= bounds[lane] } else { partners[lane] <= bounds[lane] });
                let partners = per_lane!(lane => if valid[lane] { partners[lane] as u32 } else { lane as u32 });
                let offered = per_lane!(lane => if has(present, lane) { values[lane] } else { UNDEFINED });
                registers.set_row(target.low, per_lane!(lane => offered[partners[lane] as usize % 32]));
                registers.set_predicate(in_range, mask_of(valid));
                Ok(())
            },
        );
        self.meet(Some(members), operation);
        Ok(())
    }

    pub(super) fn poll_lanes(&mut self, name: &str) -> Result<()> {
        if name == "activemask" {
            let (target, _) = (self.target(0)?, self.ty()?);
            self.run(move |Context { registers, .. }| {
                registers.set_row(target.low, [registers.mask; 32]);
                Ok(())
            });
            return Ok(());
        }
        let mode = self.choice(&["all", "any", "uni", "ballot", "add", "min", "max", "and", "or", "xor"]);
        if name == "elect" {
            self.needs(90)?;
            return self.collective(Place::SINK, |own, members, _| {
                (members.trailing_zeros(), own == members.trailing_zeros() as usize)
            });
        }
        let ty = self.ty()?;
        if name == "vote" {
            return self.vote(mode.unwrap_or_default());
        }
        let source = self.source(1)?;
        let peers = move |own: usize, members, values: &[u64; 32]| {
            members & mask_of(per_lane!(lane => ty.integer(values[lane]) == ty.integer(values[own])))
        };
        let reduce: fn(i128, i128) -> i128 = match (name, mode) {
            ("match", Some("any")) => {
                return self.collective(source, move |own, members, values| (peers(own, members, values), true));
            }
            ("match", Some("all")) => {
                return self.collective(source, move |own, members, values| {
                    match peers(own, members, values) == members {
                        true => (members, true),
                        false => (0, false),
                    }
                });
            }
            _ if !ty.is_integer() => bail!("it is simulated only for integers"),
            (_, Some("add")) => |a, b| a + b,
            (_, Some("min")) => i128::min,
            (_, Some("max")) => i128::max,
            (_, Some("and")) => |a, b| a & b,
            (_, Some("or")) => |a, b| a | b,
            (_, Some("xor")) => |a, b| a ^ b,
            _ => bail!("unknown mode"),
        };
        self.needs(80)?;
        let (target, members) = (self.target(0)?, self.members()?);
        let operation = Box::new(move |Context { registers, .. }: &mut Context| {
            let (values, masks, mut results) = (registers.get(source), registers.row(members), [0; 32]);
            let mut remaining = registers.mask;
            while let Some(leader) = lanes(remaining).next() {
                let group = masks[leader] & registers.mask | 1 << leader;
                let result = lanes(group).map(|lane| ty.integer(values[lane])).reduce(reduce).unwrap_or(0);
                lanes(group).for_each(|lane| results[lane] = result as u32);
                remaining &= !group;
            }
            registers.set_row(target.low, results);
            Ok(())
        });
        self.meet(Some(members), operation);
        Ok(())
    }

    /// Adds a step that gives each lane a word and a truth, from its number, its members and every lane's `source`.
    fn collective(
        &mut self,
        source: Place,
        function: impl Fn(usize, u32, &[u64; 32]) -> (u32, bool) + Send + Sync + 'static,
    ) -> Result<()> {
        let (target, truth_target, members) = (self.target(0)?, self.predicate_target(1)?, self.members()?);
        let operation = Box::new(move |Context { registers, .. }: &mut Context| {
            let (values, masks) = (registers.get(source), registers.row(members));
            let results: [_; 32] = per_lane!(lane => function(lane, masks[lane] & registers.mask, &values));
            registers.set_row(target.low, results.map(|(word, _)| word));
            registers.set_predicate(truth_target, mask_of(results.map(|(_, truth)| truth)));
            Ok(())
        });
        self.meet(Some(members), operation);
        Ok(())
    }

    fn vote(&mut self, mode: &str) -> Result<()> {
        let (vote, members) = (self.predicate(1)?, self.members()?);
        let (ballot, verdict) = match mode {
            "ballot" => (self.target(0)?, Predicate::SINK),
            _ => (Place::SINK, self.predicate_target(0)?),
        };
        let (by_all, by_none, negated) = (mode != "any", mode != "all", u32::from(mode == "any").wrapping_neg());
        let operation = specialise(
            #[inline(always)]
            move |Context { registers, .. }, _| {
                let (masks, votes) = (registers.row(members), registers.test(vote) & registers.mask);
                let ayes = per_lane!(lane => masks[lane] & votes);
                let all = mask_of(per_lane!(lane => by_all && ayes[lane] == masks[lane] & registers.mask));
                let none = mask_of(per_lane!(lane => by_none && ayes[lane] == 0));
                registers.set_row(ballot.low, ayes);
                registers.set_predicate(verdict, (all | none) ^ negated);
                Ok(())
            },
        );
        self.meet(Some(members), operation);
        Ok(())
    }
}
