//! The pattern, on the host. `verify.cu` makes the same one.
//!
//! Word `i` of an array is a hash of `seed + i`, and each fill has a seed of its own. So bytes
//! from another array, from an earlier fill, or from another position do not match.

/// Chooses a pattern.
#[derive(Clone, Copy)]
pub(in crate::replay) struct Seed(pub(super) u64);

impl Seed {
    /// The seed for what a line of the log writes to a slot, in one pass.
    pub(in crate::replay) fn new(pass: u64, line: u64, slot: usize) -> Self {
        Self([pass, line, slot as u64].into_iter().fold(0, |hash, part| mix(mix(hash ^ part))))
    }
}

fn mix(value: u64) -> u64 {
    let product = value.wrapping_mul(0x9E37_79B9_7F4A_7C15);
    product ^ (product >> 32)
}

fn word(Seed(seed): Seed, index: usize) -> [u8; 8] {
    mix(seed.wrapping_add(index as u64)).to_le_bytes()
}

pub(super) fn fill(bytes: &mut [u8], seed: Seed) {
    let (words, tail) = bytes.as_chunks_mut();
    for (index, to) in words.iter_mut().enumerate() {
        *to = word(seed, index);
    }
    tail.copy_from_slice(&word(seed, words.len())[..tail.len()]);
}

pub(super) fn count_wrong(bytes: &[u8], seed: Seed) -> u64 {
    let differing = |found: &[u8], index| {
        found.iter().zip(word(seed, index)).filter(|&(&found, expected)| found != expected).count()
    };
    let (words, tail) = bytes.as_chunks();
    let mut wrong = differing(tail, words.len());
    for (index, found) in words.iter().enumerate() {
        if *found != word(seed, index) {
            wrong += differing(found, index);
        }
    }
    wrong as u64
}
