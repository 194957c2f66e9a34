//! The pattern, on the host. `verify.cu` makes the same one.
//!
//! Word `i` of an array is a hash of `seed + i`, and the seed is a hash of the allocation's line.
//! So bytes from another array, or from another position in the same one, do not match.

fn mix(value: u64) -> u64 {
    let product = value.wrapping_mul(0x9E37_79B9_7F4A_7C15);
    product ^ (product >> 32)
}

pub(super) fn seed(line: u64) -> u64 {
    mix(mix(line))
}

fn word(seed: u64, index: usize) -> [u8; 8] {
    mix(seed.wrapping_add(index as u64)).to_le_bytes()
}

pub(super) fn fill(bytes: &mut [u8], seed: u64) {
    let (words, tail) = bytes.as_chunks_mut();
    for (index, to) in words.iter_mut().enumerate() {
        *to = word(seed, index);
    }
    tail.copy_from_slice(&word(seed, words.len())[..tail.len()]);
}

pub(super) fn count_wrong(bytes: &[u8], seed: u64) -> u64 {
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
