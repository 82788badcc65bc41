//! The registry as it is stored: Memory Core's JSON, plus members that Memory Core ignores.

use std::collections::{BTreeMap, HashSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::ser::PrettyFormatter;
use serde_json::value::RawValue;

use super::digest::{Digest, DigestMap};
use super::{SeatError, SeatTerms};
use crate::store::disk::LARGEST_FILE;

pub(super) const FORMAT_VERSION: u64 = 1;

/// The whole registry.
#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Document {
    /// It is zero in a registry that Memory Core wrote.
    pub format_version: u64,
    pub revision: u64,
    /// When the registry was created or restored, which tells a new registry from an old copy. It
    /// is absent if Memory Core created the registry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub begun_at: Option<Timestamp>,
    pub plane_id: String,
    pub generation: u64,
    pub rows: Vec<Row>,
    pub previous_generation_hashes: Vec<Digest>,
    /// The rows of revoked seats. They are kept outside `rows`, so that Memory Core refuses them
    /// too.
    pub revoked: Vec<Row>,
    /// The rows of tokens that were replaced one by one in this generation.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub replaced: Vec<Row>,
    /// The digests of Memory Core's tokens of all earlier generations. Those tokens name no
    /// generation, so only this list shows that they are stale.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub retired_hashes: Vec<Digest>,
    #[serde(flatten)]
    pub unknown: Members,
}

/// The registry as it is written. The rows of seats that have [terms](SeatTerms) are set apart, so
/// that Memory Core and earlier releases, which would ignore the terms, do not know those tokens.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Stored {
    #[serde(flatten)]
    plain: Document,
    #[serde(skip_serializing_if = "RowsWithTerms::is_empty")]
    with_terms: RowsWithTerms,
}

#[derive(Serialize)]
struct RowsWithTerms {
    rows: Vec<Row>,
    revoked: Vec<Row>,
    replaced: Vec<Row>,
}

/// One token, and the seat that it belongs to.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Row {
    pub token_hash: Digest,
    pub agent_identity_node_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub minted_at: Option<String>,
    /// The generation that the token names. Absent for Memory Core's tokens, which name none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_generation: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revoked_at: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revoked_in_generation: Option<u64>,
    /// When the overlap of a replaced token ends. It is absent if the token has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub valid_until: Option<Timestamp>,
    #[serde(skip_serializing_if = "SeatTerms::is_empty")]
    pub terms: SeatTerms,
    #[serde(flatten)]
    pub unknown: Members,
}

/// The members of an object that Seatgate does not know. They are kept as text, so that no number
/// loses a digit.
pub(super) type Members = BTreeMap<String, Box<RawValue>>;

/// The members of an object that have not been parsed yet. They borrow from the text.
type Unread<'a> = BTreeMap<String, &'a RawValue>;

impl Document {
    /// Parses a stored registry. `place` says where it came from, for the error.
    pub fn parse(bytes: &[u8], place: &str) -> Result<Self, SeatError> {
        Self::read(bytes)
            .map_err(|cause| SeatError::Unusable(format!("the seat registry {place} {cause}")))
    }

    /// Serializes the registry as Memory Core does: indented by four spaces, and with a final
    /// newline.
    pub fn to_bytes(&self) -> Result<Vec<u8>, SeatError> {
        let mut bytes = Vec::new();
        let mut json = serde_json::Serializer::with_formatter(
            &mut bytes,
            PrettyFormatter::with_indent(b"    "),
        );
        Stored::of(self.clone())
            .serialize(&mut json)
            .map_err(|error| SeatError::Unusable(error.to_string()))?;
        bytes.push(b'\n');
        if bytes.len() > LARGEST_FILE {
            return Err(SeatError::Unusable(
                "the registry would pass 64MiB: use a second plane".into(),
            ));
        }
        Ok(bytes)
    }

    /// Returns the names of all seats, revoked ones included.
    pub fn seat_names(&self) -> HashSet<&str> {
        self.rows
            .iter()
            .chain(&self.revoked)
            .map(Row::name)
            .collect()
    }

    /// Lists the rows that were revoked in the current generation.
    pub fn newly_revoked(&self) -> impl Iterator<Item = &Row> {
        self.revoked.iter().filter(|row| {
            row.revoked_in_generation
                .is_none_or(|when| when >= self.generation)
        })
    }

    /// Parses a registry. The error completes a sentence that begins "the seat registry".
    fn read(bytes: &[u8]) -> Result<Self, String> {
        if bytes.len() > LARGEST_FILE {
            return Err("is larger than 64MiB: check that it is the right file".into());
        }
        let text = str::from_utf8(bytes).map_err(|_| "is not UTF-8 text: save it as UTF-8")?;
        // The error gives only the line, since the file could be a token file that was named by mistake.
        let mut top: Unread<'_> = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| {
                format!(
                    "is not a JSON object (line {}): mend it, or restore its newest copy",
                    error.line()
                )
            })?;
        let format_version = optional(&mut top, "formatVersion", "a whole number")?.unwrap_or(0);
        if format_version > FORMAT_VERSION {
            return Err(format!(
                "has format version {format_version}: upgrade Seatgate to read it"
            ));
        }
        let rows = |rows: Vec<&RawValue>| {
            rows.into_iter()
                .map(Row::read)
                .collect::<Result<Vec<_>, _>>()
        };
        let objects = "a list of objects";
        let digests = "a list of SHA-256 digests";
        let mut with_terms: Unread<'_> =
            optional(&mut top, "withTerms", "an object")?.unwrap_or_default();
        let mut document = Self {
            format_version,
            revision: optional(&mut top, "revision", "a whole number")?.unwrap_or(0),
            begun_at: optional(&mut top, "begunAt", "a time")?,
            plane_id: required(&mut top, "planeId", "a string")?,
            generation: required::<std::num::NonZero<u64>>(&mut top, "generation", "1 or more")?
                .get(),
            rows: rows(required(&mut top, "rows", objects)?)?,
            previous_generation_hashes: required(&mut top, "previousGenerationHashes", digests)?,
            revoked: rows(optional(&mut top, "revoked", objects)?.unwrap_or_default())?,
            replaced: rows(optional(&mut top, "replaced", objects)?.unwrap_or_default())?,
            retired_hashes: optional(&mut top, "retiredHashes", digests)?.unwrap_or_default(),
            unknown: rest(top),
        };
        // These come first, so that a rotation keeps the terms of a name that an earlier release minted again.
        for (key, list) in [
            ("rows", &mut document.rows),
            ("revoked", &mut document.revoked),
            ("replaced", &mut document.replaced),
        ] {
            let mut all = rows(optional(&mut with_terms, key, objects)?.unwrap_or_default())?;
            all.append(list);
            *list = all;
        }
        document.check_one_identity_per_token()?;
        Ok(document)
    }

    fn check_one_identity_per_token(&self) -> Result<(), String> {
        let mut owners = DigestMap::default();
        for row in self.rows.iter().chain(&self.replaced) {
            if let Some(other) = owners.insert(row.token_hash, row.name())
                && other != row.name()
            {
                return Err(format!(
                    "gives one token to both {other:?} and {:?}: remove a row",
                    row.name()
                ));
            }
        }
        Ok(())
    }
}

impl Stored {
    fn of(mut plain: Document) -> Self {
        let take = |rows: &mut Vec<Row>| -> Vec<Row> {
            rows.extract_if(.., |row| !row.terms.is_empty()).collect()
        };
        let with_terms = RowsWithTerms {
            rows: take(&mut plain.rows),
            revoked: take(&mut plain.revoked),
            replaced: take(&mut plain.replaced),
        };
        Self { plain, with_terms }
    }
}

impl RowsWithTerms {
    fn is_empty(&self) -> bool {
        self.rows.is_empty() && self.revoked.is_empty() && self.replaced.is_empty()
    }
}

impl Row {
    /// Whether an earlier release has opened a generation after this row's, without seeing the row.
    pub fn was_left_behind(&self, generation: u64) -> bool {
        !self.terms.is_empty() && self.token_generation != Some(generation)
    }

    /// Returns the seat's name, without the prefixes of its node id.
    pub fn name(&self) -> &str {
        let id = &self.agent_identity_node_id;
        let handle = id.strip_prefix("AGENT_IDENTITY:").unwrap_or(id);
        handle.strip_prefix('@').unwrap_or(handle)
    }

    fn read(row: &RawValue) -> Result<Self, String> {
        let mut row: Unread<'_> = serde_json::from_str(row.get()).map_err(
            |_| "has a row that is not a JSON object: mend it, or restore its newest copy",
        )?;
        Ok(Self {
            token_hash: required(&mut row, "tokenHash", "a SHA-256 digest in every row")?,
            agent_identity_node_id: required(
                &mut row,
                "agentIdentityNodeId",
                "a string in every row",
            )?,
            minted_at: optional(&mut row, "mintedAt", "a string")?,
            token_generation: optional(&mut row, "tokenGeneration", "a whole number")?,
            revoked_at: optional(&mut row, "revokedAt", "a string")?,
            revoked_in_generation: optional(&mut row, "revokedInGeneration", "a whole number")?,
            valid_until: optional(&mut row, "validUntil", "a time")?,
            terms: optional(&mut row, "terms", "terms that this release knows")?
                .unwrap_or_default(),
            unknown: rest(row),
        })
    }
}

/// Copies the members that are left after the known ones were taken.
fn rest(object: Unread<'_>) -> Members {
    object
        .into_iter()
        .map(|(key, value)| (key, value.to_owned()))
        .collect()
}

/// Takes the member `key` out of `object` and parses it. `expected` describes a valid value, for
/// the error.
fn required<'a, T: Deserialize<'a>>(
    object: &mut Unread<'a>,
    key: &str,
    expected: &str,
) -> Result<T, String> {
    optional(object, key, expected)?.ok_or_else(|| format!("lacks `{key}`: it must be {expected}"))
}

/// Takes the member `key` out of `object` and parses it. Returns `None` if it is absent or null.
fn optional<'a, T: Deserialize<'a>>(
    object: &mut Unread<'a>,
    key: &str,
    expected: &str,
) -> Result<Option<T>, String> {
    let Some(value) = object.remove(key) else {
        return Ok(None);
    };
    serde_json::from_str(value.get())
        .map_err(|_| format!("has a bad `{key}`: it must be {expected}"))
}
