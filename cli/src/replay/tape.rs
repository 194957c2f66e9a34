//! A list of mostly small numbers, stored seven bits to the byte.

use crate::failure::Failure;

const LONGEST_NUMBER: usize = 10;

#[derive(Default)]
pub(super) struct Tape(Vec<u8>);

impl Tape {
    pub(super) fn push(&mut self, numbers: &[u64]) -> Result<(), Failure> {
        let reserved = self.0.try_reserve(numbers.len() * LONGEST_NUMBER);
        reserved.map_err(|_| Failure::failed("out of host memory for the log's events"))?;
        for mut number in numbers.iter().copied() {
            while number >= 0x80 {
                self.0.push(number as u8 | 0x80);
                number >>= 7;
            }
            self.0.push(number as u8);
        }
        Ok(())
    }

    pub(super) fn numbers(&self) -> Numbers<'_> {
        Numbers(self.0.iter())
    }
}

pub(super) struct Numbers<'a>(std::slice::Iter<'a, u8>);

impl Iterator for Numbers<'_> {
    type Item = u64;

    fn next(&mut self) -> Option<u64> {
        let (mut number, mut shift) = (0, 0);
        loop {
            let byte = *self.0.next()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(number);
            }
            shift += 7;
        }
    }
}
