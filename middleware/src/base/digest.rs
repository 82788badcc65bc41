//! SHA-256, a hasher for tables whose keys are digests, and comparison in constant time.

use std::hash::Hasher;

use aws_lc_rs::digest::{SHA256, digest};

pub(crate) fn sha256(bytes: impl AsRef<[u8]>) -> [u8; 32] {
    let mut hash = [0; 32];
    hash.copy_from_slice(digest(&SHA256, bytes.as_ref()).as_ref());
    hash
}

/// Returns the first 128 bits of the SHA-256 of `bytes`. Stored ids and keys depend on this, so it
/// must not change.
pub(crate) fn sha256_half(bytes: impl AsRef<[u8]>) -> u128 {
    sha256(bytes)
        .first_chunk()
        .map_or(0, |half| u128::from_be_bytes(*half))
}

/// A hasher for keys that are already uniform, such as digests. It only combines their bytes.
///
/// A key must be written in multiples of eight bytes, because any remainder is ignored.
#[derive(Default)]
pub(crate) struct DigestHasher(u64);

impl Hasher for DigestHasher {
    fn write(&mut self, bytes: &[u8]) {
        let (words, _) = bytes.as_chunks();
        for word in words {
            self.0 ^= u64::from_ne_bytes(*word);
        }
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

/// Compares two byte strings in a time that depends only on their lengths.
pub(crate) fn are_equal(one: &[u8], other: &[u8]) -> bool {
    // `fold` has no early exit, and is vectorised.
    let difference = || {
        one.iter()
            .zip(other)
            .fold(0, |all, (one, other)| all | (one ^ other))
    };
    one.len() == other.len() && std::hint::black_box(difference()) == 0
}
