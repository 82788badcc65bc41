//! The token: `sgs_<plane>_<generation>_<64 hex digits>_<CRC-32 of all before it>`.

use std::fmt;
use std::path::{Path, PathBuf};

use secrecy::{ExposeSecret, SecretString};

use super::SeatError;
use super::digest::Digest;
use super::plane::Plane;
use crate::store::StoreError;

pub(super) const PREFIX: &str = "sgs_";

/// A seat's new token. The registry keeps only its digest, so it cannot be read again later.
/// `Debug` does not show it.
#[derive(Clone)]
pub struct Minted {
    pub(super) name: String,
    pub(super) generation: u64,
    pub(super) token: SecretString,
    pub(super) path: Option<PathBuf>,
}

impl Minted {
    /// Returns the seat's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the generation in which the token is valid.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// Returns the secret token. Keep it out of logs and command lines.
    pub fn expose_token(&self) -> &str {
        self.token.expose_secret()
    }

    /// Returns the file that holds the token, if the registry has a
    /// [`tokens_dir`](super::Registry::tokens_dir).
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    pub(super) fn new(name: &str, plane: &Plane, generation: u64) -> Result<Self, SeatError> {
        let mut secret = [0; 32];
        getrandom::fill(&mut secret).map_err(StoreError::from)?;
        Ok(Self {
            name: name.to_owned(),
            generation,
            token: spell(plane, generation, secret).into(),
            path: None,
        })
    }

    pub(super) fn digest(&self) -> Digest {
        Digest::of(self.expose_token())
    }
}

impl fmt::Debug for Minted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Minted")
            .field("name", &self.name)
            .field("generation", &self.generation)
            .finish_non_exhaustive()
    }
}

/// The plane and generation that a token names. Anyone can make these up, so they only choose the
/// reason of a refusal.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Claims<'a> {
    pub plane_label: &'a str,
    pub generation: u64,
}

impl<'a> Claims<'a> {
    /// Parses a token, or returns `None` if its form or checksum is wrong. It reads from the right,
    /// because a plane's name may hold `_`.
    pub fn parse(token: &'a str) -> Option<Self> {
        let (body, sum) = token.rsplit_once('_')?;
        let mut parts = body.strip_prefix(PREFIX)?.rsplitn(3, '_');
        let secret = parts.next()?;
        let generation = parts.next()?.parse().ok()?;
        let plane_label = parts.next()?;
        if secret.len() != 64 || sum != checksum(body) {
            return None;
        }
        Some(Self {
            plane_label,
            generation,
        })
    }
}

/// Writes out a token with its checksum.
fn spell(plane: &Plane, generation: u64, secret: [u8; 32]) -> String {
    let body = format!("{PREFIX}{}_{generation}_{}", plane.label, Digest(secret));
    format!("{body}_{}", checksum(&body))
}

fn checksum(body: &str) -> String {
    format!("{:08x}", crc32fast::hash(body.as_bytes()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_format_is_frozen() {
        let token = spell(&Plane::new("my plane_1").unwrap(), 7, [0x0a; 32]);
        assert_eq!(
            token,
            format!("sgs_my~20plane_1_7_{}_51cb0771", "0a".repeat(32))
        );
    }

    proptest! {
        #![proptest_config(crate::base::test_support::seeded())]

        #[test]
        fn any_plane_and_generation_can_be_read_back(name in "p[^/\\\\\\pC]{0,40}p", generation: u64, secret: [u8; 32]) {
            let plane = Plane::new(&name).unwrap();
            let token = spell(&plane, generation, secret);
            prop_assert!(token.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte)));
            prop_assert_eq!(Claims::parse(&token), Some(Claims { plane_label: &plane.label, generation }));
        }

        #[test]
        fn a_mistyped_or_cut_token_is_malformed(secret: [u8; 32], at in 0..85_usize, other in "[!-~]") {
            let token = spell(&Plane::new("local").unwrap(), 1, secret);
            let mistyped = [&token[..at], &other, &token[at + 1..]].concat();
            prop_assert_eq!(Claims::parse(&mistyped).is_some(), mistyped == token);
            prop_assert_eq!(Claims::parse(&token[..at]), None);
        }
    }
}
