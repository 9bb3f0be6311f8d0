//! Turns a column of numbers into small ones, and those into bytes that compress well.

/// The type of a column of numbers. Each is a way to make its usual values small.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoding {
    Plain,
    /// Each less the one before it.
    Delta,
    /// Ids that are often a little above all before them. Odd is such an id, as twice its distance
    /// from the last one, less one. Even is twice any other.
    Rising,
    /// The parents in a tree whose new nodes mostly form chains. Each is its distance below a
    /// guess, which grows by one a row and is never under a parent that came before.
    Parents,
}

fn zigzag(difference: u64) -> u64 {
    (difference << 1) ^ ((difference as i64 >> 63) as u64)
}

fn unzigzag(code: u64) -> u64 {
    (code >> 1) ^ (code & 1).wrapping_neg()
}

impl Encoding {
    /// `Rising` is for ids, and loses a value's top bit.
    pub(super) fn encode(self, values: &mut [u64]) {
        let mut last = 0_u64;
        match self {
            Self::Plain => {}
            Self::Delta => values.iter_mut().for_each(|value| {
                (*value, last) = (zigzag(value.wrapping_sub(last)), *value);
            }),
            Self::Rising => values.iter_mut().for_each(|value| {
                let code = if *value > last {
                    ((*value - last) << 1).wrapping_sub(1)
                } else {
                    *value << 1
                };
                (*value, last) = (code, last.max(*value));
            }),
            Self::Parents => values.iter_mut().for_each(|value| {
                let guess = last.wrapping_add(1);
                (*value, last) = (zigzag(guess.wrapping_sub(*value)), guess.max(*value));
            }),
        }
    }

    pub(super) fn decode(self, codes: &mut [u64]) {
        let mut last = 0_u64;
        match self {
            Self::Plain => {}
            Self::Delta => codes.iter_mut().for_each(|code| {
                last = last.wrapping_add(unzigzag(*code));
                *code = last;
            }),
            Self::Rising => codes.iter_mut().for_each(|code| {
                let (half, is_new) = (code.div_ceil(2), *code & 1 == 1);
                last = last.wrapping_add(if is_new { half } else { 0 });
                *code = if is_new { last } else { half };
            }),
            Self::Parents => codes.iter_mut().for_each(|code| {
                let guess = last.wrapping_add(1);
                *code = guess.wrapping_sub(unzigzag(*code));
                last = guess.max(*code);
            }),
        }
    }
}

/// A 64-bit number has at most this many groups of seven bits.
const PLANES: usize = 10;

/// LEB128, taken apart: every number's first byte, then the second of those that have one, and so
/// on. The planes differ in how random they are, so each compresses better alone.
pub(super) fn to_planes(codes: &[u64]) -> Vec<Vec<u8>> {
    let (mut planes, mut rest) = (Vec::new(), codes.to_vec());
    while !rest.is_empty() {
        planes.push(
            rest.iter()
                .map(|&code| code as u8 & 0x7f | u8::from(code > 0x7f) << 7)
                .collect(),
        );
        rest.retain_mut(|code| {
            *code >>= 7;
            *code != 0
        });
    }
    planes
}

/// Reads `count` numbers from the start of `bytes`, and leaves what follows them.
pub(super) fn from_planes(bytes: &mut &[u8], count: usize) -> Option<Vec<u64>> {
    let (mut planes, mut length) = (Vec::new(), count);
    while length > 0 && planes.len() < PLANES {
        let plane = bytes.split_off(..length)?;
        length = plane.iter().map(|&byte| usize::from(byte >> 7)).sum();
        planes.push(plane);
    }
    (length == 0).then_some(())?;
    // From the highest plane down, the numbers so far are spread out in place, the last first.
    let (mut codes, mut upper) = (vec![0_u64; count], 0);
    for plane in planes.into_iter().rev() {
        let (codes, mut next) = (&mut codes[..plane.len()], upper);
        for (index, &byte) in plane.iter().enumerate().rev() {
            let has_more = u64::from(byte >> 7);
            next -= has_more as usize;
            codes[index] = u64::from(byte & 0x7f) | (codes[next] << 7) & has_more.wrapping_neg();
        }
        upper = plane.len();
    }
    Some(codes)
}

/// What a column of numbers can hold.
pub trait Number: Sized {
    fn to_stored(&self) -> u64;
    /// `None` if it doesn't fit.
    fn from_stored(stored: u64) -> Option<Self>;
}

macro_rules! numbers {
    ($wide:ty: $($narrow:ty),*) => {$(
        impl Number for $narrow {
            #[inline]
            fn to_stored(&self) -> u64 {
                <$wide>::from(*self) as u64
            }

            #[inline]
            fn from_stored(stored: u64) -> Option<Self> {
                Self::try_from(stored as $wide).ok()
            }
        }
    )*};
}

numbers!(u64: u8, u16, u32, u64);
numbers!(i64: i32, i64);

impl Number for bool {
    fn to_stored(&self) -> u64 {
        u64::from(*self)
    }

    fn from_stored(stored: u64) -> Option<Self> {
        Some(stored != 0)
    }
}

/// 0 is `None`, and the other values are one higher than they are.
impl<N: Number> Number for Option<N> {
    fn to_stored(&self) -> u64 {
        self.as_ref()
            .map_or(0, |number| number.to_stored().wrapping_add(1))
    }

    fn from_stored(stored: u64) -> Option<Self> {
        stored
            .checked_sub(1)
            .map_or(Some(None), |stored| N::from_stored(stored).map(Some))
    }
}
