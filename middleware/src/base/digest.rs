//! SHA-256, and tables that are keyed by it.

use std::hash::Hasher;

use aws_lc_rs::digest::{SHA256, digest};

pub(crate) fn sha256(bytes: impl AsRef<[u8]>) -> [u8; 32] {
    let mut hash = [0; 32];
    hash.copy_from_slice(digest(&SHA256, bytes.as_ref()).as_ref());
    hash
}

/// The first half of the digest. Stored ids and keys are made of it.
pub(crate) fn sha256_half(bytes: impl AsRef<[u8]>) -> u128 {
    sha256(bytes)
        .first_chunk()
        .map_or(0, |half| u128::from_be_bytes(*half))
}

/// A digest is uniform, so hashing it again would only cost time.
#[derive(Default)]
pub(crate) struct DigestHasher(u64);

impl Hasher for DigestHasher {
    fn write(&mut self, bytes: &[u8]) {
        self.0 = bytes
            .as_chunks()
            .0
            .iter()
            .fold(self.0, |sum, word| sum ^ u64::from_ne_bytes(*word));
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

/// The time that it takes tells only the lengths.
pub(crate) fn are_equal(one: &[u8], other: &[u8]) -> bool {
    // `fold` has no early exit, and is vectorised.
    let difference = || {
        one.iter()
            .zip(other)
            .fold(0, |all, (one, other)| all | (one ^ other))
    };
    one.len() == other.len() && std::hint::black_box(difference()) == 0
}
