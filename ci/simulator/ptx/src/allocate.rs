//! Register allocation. PTX names thousands of registers; sharing rows keeps a block's warps in the CPU's cache.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::flatten::Flat;
use crate::run::{Place, Predicate, Slot};
use crate::syntax::{Operand, Type};

#[derive(Clone, Copy)]
pub enum Home {
    Unused,
    Rows(Place),
    Predicate(Predicate),
}

pub struct Allocation {
    /// By virtual register.
    pub homes: Vec<Home>,
    pub rows: u32,
    pub predicates: u32,
}

/// The instructions between which a register may hold a value.
#[derive(Clone, Copy)]
struct Life {
    first: usize,
    last: usize,
    starts_with_write: bool,
}

pub fn allocate(flat: &Flat) -> Allocation {
    let mut lives: Vec<_> = lives(flat).into_iter().enumerate().filter_map(|(id, life)| Some((id, life?))).collect();
    lives.sort_by_key(|(_, life)| life.first);

    let homes = vec![Home::Unused; flat.registers.len()];
    let mut allocation = Allocation { homes, rows: Slot::RESERVED, predicates: Predicate::RESERVED };
    let (mut busy, mut free) = (BinaryHeap::new(), Vec::new());
    for (register, life) in lives {
        while let Some(&Reverse((last, row))) = busy.peek()
            && last < life.first
        {
            busy.pop();
            free.push(row);
        }
        let mut take = || {
            let row = free.pop().unwrap_or_else(|| {
                allocation.rows += 1;
                allocation.rows - 1
            });
            busy.push(Reverse((life.last, row)));
            Slot::row(row)
        };
        allocation.homes[register] = match flat.registers[register] {
            Type::Predicate => {
                allocation.predicates += 1;
                Home::Predicate(Predicate::number(allocation.predicates - 1))
            }
            ty if ty.bits() == 64 => Home::Rows(Place { low: take(), high: take() }),
            _ => Home::Rows(Place { low: take(), high: Slot::SINK }),
        };
    }
    allocation
}

fn lives(flat: &Flat) -> Vec<Option<Life>> {
    let mut lives: Vec<Option<Life>> = vec![None; flat.registers.len()];
    let mut entered = vec![false; flat.instructions.len()];
    let mut loops: Vec<(usize, usize)> = Vec::new();
    for (index, instruction) in flat.instructions.iter().enumerate() {
        let overwrites = instruction.guard.is_none() && instruction.name() != "wgmma";
        // Sources first, so that a register that is both read and written counts as read.
        for (position, operand) in instruction.operands.iter().enumerate().rev().chain((1..).zip(&instruction.guard)) {
            let starts_with_write = position == 0 && overwrites && !matches!(operand, Operand::Offset(..));
            each_register(operand, &mut |register| {
                lives[register].get_or_insert(Life { first: index, last: index, starts_with_write }).last = index;
            });
        }
        if let [Operand::Label(label)] = instruction.operands[..] {
            let mut start = flat.labels[label];
            entered[start] |= start != index + 1 || instruction.guard.is_some();
            if start <= index {
                while let Some((earlier, _)) = loops.pop_if(|(_, end)| *end >= start) {
                    start = start.min(earlier);
                }
                loops.push((start, index));
            }
        }
    }

    // A value lasts through the loops that it touches, unless it is made and used up with no way in between.
    let entries: Vec<usize> = (0..entered.len()).filter(|&index| entered[index]).collect();
    let stretch = |index| entries.partition_point(|&entry| entry <= index);
    let around = |index| loops.get(loops.partition_point(|&(_, end)| end < index)).filter(|(start, _)| *start <= index);
    for life in lives.iter_mut().flatten() {
        if !life.starts_with_write || stretch(life.first) != stretch(life.last) {
            life.first = around(life.first).map_or(life.first, |&(start, _)| start);
            life.last = around(life.last).map_or(life.last, |&(_, end)| end);
        }
    }
    lives
}

pub fn each_register(operand: &Operand, visit: &mut impl FnMut(usize)) {
    match operand {
        Operand::Register(register) => visit(*register),
        Operand::Not(inner) | Operand::Offset(inner, _) => each_register(inner, visit),
        Operand::List(items) => items.iter().for_each(|item| each_register(item, visit)),
        _ => {}
    }
}
