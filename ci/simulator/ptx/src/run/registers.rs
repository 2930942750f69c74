//! A warp's registers: rows of 32 lanes of 32 bits. A 64-bit register is two rows, and a predicate is one mask.

pub type Lanes = [u32; 32];
pub const ALL_LANES: u32 = u32::MAX;

/// The array of `$value` for each lane, as a loop that is sure to be inlined and so vectorised at the caller's level.
macro_rules! per_lane {
    ($lane:ident => $value:expr) => {{
        let mut values = [Default::default(); 32];
        #[allow(clippy::needless_range_loop)]
        for $lane in 0..32 {
            values[$lane] = $value;
        }
        values
    }};
}
pub(crate) use per_lane;

/// The lanes of a mask, lowest first.
#[inline(always)]
pub fn lanes(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then_some(mask.trailing_zeros() as usize % 32);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

#[inline(always)]
pub fn has(mask: u32, lane: usize) -> bool {
    mask & (1 << lane) != 0
}

#[inline(always)]
pub fn mask_of(truths: [bool; 32]) -> u32 {
    let mut mask = 0;
    for (lane, &truth) in truths.iter().enumerate() {
        mask |= u32::from(truth) << lane;
    }
    mask
}

#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub struct Row(pub Lanes);

impl Row {
    #[inline(always)]
    pub fn set(&mut self, values: Lanes, mask: u32) {
        if mask == ALL_LANES { self.0 = values } else { blend(&mut self.0, values, mask) }
    }
}

/// The byte offset of a row among the warp's own or, with the top bit set, among the kernel's constants.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Slot(u32);

impl Slot {
    /// Takes what nobody reads.
    pub const SINK: Self = Self::row(0);
    pub const RESERVED: u32 = 3;
    const CONSTANT: u32 = 1 << 31;

    pub const fn row(index: u32) -> Self {
        Self(index * size_of::<Row>() as u32)
    }

    pub const fn constant(index: u32) -> Self {
        Self(Self::row(index).0 | Self::CONSTANT)
    }
}

/// An operand. `high` matters only at 64 bits, and narrower readers ignore the bits above their own.
#[derive(Clone, Copy)]
pub struct Place {
    pub low: Slot,
    pub high: Slot,
}

impl Place {
    pub const SINK: Self = Self::narrow(Slot::SINK);
    /// Carries a value between the steps of one instruction.
    pub const SCRATCH: Self = Self { low: Slot::row(1), high: Slot::row(2) };

    pub const fn narrow(low: Slot) -> Self {
        Self { low, high: Slot::SINK }
    }

    pub fn is_wide(self) -> bool {
        self.high != Slot::SINK
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Predicate {
    index: u32,
    flip: u32,
}

impl Predicate {
    pub const FALSE: Self = Self::number(0);
    pub const TRUE: Self = Self::FALSE.not();
    pub const SINK: Self = Self::number(1);
    pub const CARRY: Self = Self::number(2);
    pub const SCRATCH: [Self; 2] = [Self::number(3), Self::number(4)];
    pub const RESERVED: u32 = 5;

    pub const fn number(index: u32) -> Self {
        Self { index, flip: 0 }
    }

    pub const fn not(self) -> Self {
        Self { flip: !self.flip, ..self }
    }
}

/// A type that a lane can hold.
pub trait Value: Copy + Default + Send + Sync + 'static {
    fn from_bits(bits: u64) -> Self;
    fn to_bits(self) -> u64;
}

macro_rules! values {
    ($($ty:ty: $bits:ident => $from:expr, $value:ident => $to:expr;)*) => {$(
        impl Value for $ty {
            #[inline(always)]
            fn from_bits($bits: u64) -> Self {
                $from
            }

            #[inline(always)]
            fn to_bits(self) -> u64 {
                let $value = self;
                $to
            }
        }
    )*};
}

values! {
    (): _bits => (), _value => 0;
    u16: bits => bits as u16, value => value.into();
    i16: bits => bits as i16, value => value as u64;
    u32: bits => bits as u32, value => value.into();
    i32: bits => bits as i32, value => value as u64;
    u64: bits => bits, value => value;
    i64: bits => bits as i64, value => value as u64;
    f32: bits => f32::from_bits(bits as u32), value => value.to_bits().into();
    f64: bits => f64::from_bits(bits), value => value.to_bits();
}

/// The registers of the running warp. Writes reach only the lanes of `mask`.
pub struct Registers {
    rows: *mut Row,
    constants: *const Row,
    predicates: *mut u32,
    pub mask: u32,
}

// SAFETY, for each access below: `new` was promised storage for every slot and predicate that the decoder handed out,
// and the decoder never makes a constant the target of an instruction.
impl Registers {
    /// # Safety
    /// The slices must have the sizes that the running kernel's program asks for, and outlive the result.
    pub unsafe fn new(rows: &mut [Row], constants: &[Row], predicates: &mut [u32]) -> Self {
        let constants = constants.as_ptr().wrapping_byte_sub(Slot::CONSTANT as usize);
        Self { rows: rows.as_mut_ptr(), constants, predicates: predicates.as_mut_ptr(), mask: 0 }
    }

    #[inline(always)]
    pub fn row(&self, slot: Slot) -> Lanes {
        let base = std::hint::select_unpredictable(slot.0 < Slot::CONSTANT, self.rows.cast_const(), self.constants);
        unsafe { (*base.wrapping_byte_add(slot.0 as usize)).0 }
    }

    #[inline(always)]
    pub fn set_row(&mut self, slot: Slot, values: Lanes) {
        unsafe { &mut *self.rows.byte_add(slot.0 as usize) }.set(values, self.mask);
    }

    #[inline(always)]
    pub fn get<T: Value>(&self, place: Place) -> [T; 32] {
        let low = self.row(place.low);
        let high = if size_of::<T>() == 8 { self.row(place.high) } else { [0; 32] };
        per_lane!(lane => T::from_bits(u64::from(high[lane]) << 32 | u64::from(low[lane])))
    }

    #[inline(always)]
    pub fn set<T: Value>(&mut self, place: Place, values: [T; 32]) {
        self.set_row(place.low, per_lane!(lane => values[lane].to_bits() as u32));
        if size_of::<T>() == 8 {
            self.set_row(place.high, per_lane!(lane => (values[lane].to_bits() >> 32) as u32));
        }
    }

    /// The lowest active lane.
    pub fn leader(&self) -> usize {
        self.mask.trailing_zeros() as usize % 32
    }

    /// An operand that every lane gives alike.
    pub fn uniform(&self, place: Place) -> u32 {
        self.row(place.low)[self.leader()]
    }

    #[inline(always)]
    pub fn test(&self, predicate: Predicate) -> u32 {
        unsafe { *self.predicates.add(predicate.index as usize) ^ predicate.flip }
    }

    #[inline(always)]
    pub fn set_predicate(&mut self, predicate: Predicate, truths: u32) {
        let stored = unsafe { &mut *self.predicates.add(predicate.index as usize) };
        *stored = *stored & !self.mask | truths & self.mask;
    }
}

#[inline(never)]
fn blend(row: &mut Lanes, values: Lanes, mask: u32) {
    for lane in 0..32 {
        let taken = u32::from(has(mask, lane)).wrapping_neg();
        row[lane] = row[lane] & !taken | values[lane] & taken;
    }
}
