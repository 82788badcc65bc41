//! The SHA-256 of a token's text, which is all that the registry knows of it.

use std::collections::HashMap;
use std::fmt;
use std::hash::{BuildHasherDefault, Hash, Hasher};

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::base::digest::{DigestHasher, sha256};

/// A SHA-256 digest. It is displayed and stored as lowercase hexadecimal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Digest(pub [u8; 32]);

pub(super) type DigestMap<V> = HashMap<Digest, V, BuildHasherDefault<DigestHasher>>;

impl Digest {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(sha256(bytes))
    }

    fn parse(hex: &str) -> Option<Self> {
        if hex.len() != 64 || !hex.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return None;
        }
        let mut bytes = [0; 32];
        bytes[..16].copy_from_slice(&u128::from_str_radix(&hex[..32], 16).ok()?.to_be_bytes());
        bytes[16..].copy_from_slice(&u128::from_str_radix(&hex[32..], 16).ok()?.to_be_bytes());
        Some(Self(bytes))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (halves, _) = self.0.as_chunks::<16>();
        for half in halves {
            write!(f, "{:032x}", u128::from_be_bytes(*half))?;
        }
        Ok(())
    }
}

impl Hash for Digest {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(&self.0);
    }
}

impl Serialize for Digest {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Digest {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::parse(&String::deserialize(deserializer)?)
            .ok_or_else(|| D::Error::custom("not a SHA-256"))
    }
}
