//! Turns a provider's login into a user id that no two people share, and that the backend can take.

use super::Identity;
use crate::base::digest::sha256_half;
use crate::mcp::refusal::Refusal;

const LONGEST_ID: usize = 1024;
/// The longest readable part of a mapped id, in bytes.
const STEM: usize = 48;
const SEPARATOR: &str = "--";
const DIGEST_DIGITS: usize = 32;
/// The identities that Memory Core makes at its first start, and trusts more than others.
const SEEDED: [&str; 8] = [
    "tobiu",
    "neo-opus-ada",
    "neo-opus-grace",
    "neo-opus-vega",
    "neo-fable",
    "neo-fable-clio",
    "neo-gemini-pro",
    "neo-gpt",
];

/// The naming rules and extra headers of a particular backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Profile {
    /// Neo.mjs Memory Core. Adds `X-Preferred-Username`, refuses the ids `shared` and `system`, and maps an
    /// id that it cannot take, such as an e-mail address, to a readable stem and a digest.
    MemoryCore,
    /// Neo.mjs Memory Core, without mapping ids. Use it for data that is already stored under ids
    /// such as e-mail addresses.
    MemoryCoreUnmapped,
    /// Neo.mjs Knowledge Base. A caller has the same id as under [`MemoryCore`](Self::MemoryCore). The id
    /// `neo-shared` is refused too, because everyone reads that tenant's documents.
    KnowledgeBase,
    /// Neo.mjs Knowledge Base, without mapping ids.
    KnowledgeBaseUnmapped,
}

impl Profile {
    /// Whether the backend is Knowledge Base.
    pub(crate) fn is_knowledge_base(self) -> bool {
        matches!(self, Self::KnowledgeBase | Self::KnowledgeBaseUnmapped)
    }

    fn maps_names(self) -> bool {
        matches!(self, Self::MemoryCore | Self::KnowledgeBase)
    }

    /// Whether `identity` has the user id that this profile gives it.
    pub(crate) fn has_named(self, identity: &Identity) -> bool {
        if self.maps_names() && identity.has_aliases() && looks_mapped(identity.name()) {
            return true;
        }
        !identity.is_anonymous()
            && self
                .map(identity.name())
                .is_ok_and(|id| id.as_deref().unwrap_or(identity.name()) == identity.user_id())
    }

    /// Returns the mapped id for `name`, or `None` if the backend can take the name as it is. The
    /// error says why the name cannot be used at all.
    fn map(self, name: &str) -> Result<Option<String>, &'static str> {
        if matches!(name, "shared" | "system") {
            return Err("Memory Core reserves it");
        }
        if looks_mapped(name) {
            return Err("it imitates a mapped id");
        }
        if self.is_knowledge_base() && name == "neo-shared" {
            return Err("Knowledge Base shows that tenant's documents to everyone");
        }
        if self.maps_names() {
            return Ok((!fits_memory_core(name)).then(|| mapped(name)));
        }
        if name.starts_with('@') {
            return Err("the backend would drop its `@`");
        }
        Ok(None)
    }
}

/// The naming rules of one route.
#[derive(Clone, Debug)]
pub(super) struct NamingRules {
    /// The prefix of every source that has one.
    pub prefixes: Vec<String>,
    pub profile: Option<Profile>,
}

impl NamingRules {
    /// Checks and maps a pinned `name` as [`assign`](Self::assign) does. A pin from the identity
    /// graph may be mapped already, and is then kept.
    pub fn assign_pinned(&self, prefix: &str, name: &str) -> Result<Option<String>, Refusal> {
        if self.profile.is_some_and(Profile::maps_names) && looks_mapped(name) {
            return Ok(None);
        }
        self.assign(prefix, name)
    }

    /// Refuses a name that Memory Core seeds and trusts, unless `is_meant` says that the operator
    /// listed this caller under it.
    pub fn check_reserved(
        &self,
        caller: &Identity,
        is_meant: impl FnOnce() -> bool,
    ) -> Result<(), Refusal> {
        if self.profile.is_none() || !SEEDED.contains(&caller.name()) || is_meant() {
            return Ok(());
        }
        let fix = "if this is that person, list the name in the source's allow_users";
        tracing::info!(received = ?caller.name(), fix, "a user id is unusable: Memory Core seeds and trusts it");
        Err(Refusal::UnusableIdentity)
    }

    /// Returns `names`, each followed by its mapped id if the profile maps it.
    pub fn with_ids<'a>(&self, names: impl Iterator<Item = &'a String>) -> Vec<String> {
        let mut all = Vec::new();
        for name in names {
            all.push(name.clone());
            if let Some(profile) = self.profile
                && let Ok(Some(id)) = profile.map(name)
            {
                all.push(id);
            }
        }
        all
    }

    /// Checks that `name`, which begins with its source's `prefix`, can be a user id. Returns the
    /// mapped id if the profile has to map it.
    pub fn assign(&self, prefix: &str, name: &str) -> Result<Option<String>, Refusal> {
        let verdict = if name.len() > LONGEST_ID {
            Err("it is longer than 1024 bytes")
        } else if prefix.is_empty() && self.prefixes.iter().any(|other| begins_with(name, other)) {
            Err("it falls into another source's user_prefix")
        } else if name.is_empty() && self.profile.is_some() {
            Err("the profile needs a user")
        } else {
            self.profile.map_or(Ok(None), |profile| profile.map(name))
        };
        verdict.map_err(|why| {
            let fix = "rename the account, or change the source's user_prefix or user_claim";
            tracing::info!(received = ?name, fix, "a user id is unusable: {why}");
            Refusal::UnusableIdentity
        })
    }
}

/// Returns whether `name` matches one of `known`, ignoring case. A known id that is mapped matches
/// the name that it was mapped from.
pub(crate) fn is_among(known: &[String], name: &str) -> bool {
    known
        .iter()
        .any(|own| unicase::eq(own.as_str(), name) || (looks_mapped(own) && *own == mapped(name)))
}

/// Returns whether `name` begins with `prefix`. It ignores ASCII case, because a backend may.
pub(crate) fn begins_with(name: &str, prefix: &str) -> bool {
    name.as_bytes()
        .get(..prefix.len())
        .is_some_and(|start| start.eq_ignore_ascii_case(prefix.as_bytes()))
}

fn is_name_char(char: char) -> bool {
    char.is_ascii_alphanumeric() || matches!(char, '.' | '_' | '-')
}

fn fits_memory_core(name: &str) -> bool {
    name.len() <= 255
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(is_name_char)
}

/// Returns whether `name` has the form of a mapped id: a stem, `--` and 32 hex digits.
pub(crate) fn looks_mapped(name: &str) -> bool {
    name.rsplit_once(SEPARATOR).is_some_and(|(_, tail)| {
        tail.len() == DIGEST_DIGITS && tail.bytes().all(|byte| byte.is_ascii_hexdigit())
    })
}

/// Maps `name` to a readable stem and a digest, such as `ada-example.com--<32 hex digits>`. Users'
/// data is stored under the result, so this function must never change.
pub(crate) fn mapped(name: &str) -> String {
    let words: Vec<&str> = name
        .split(|char| !is_name_char(char))
        .filter(|word| !word.is_empty())
        .collect();
    let words = words.join("-");
    let not_alphanumeric = |char: char| !char.is_ascii_alphanumeric();
    let stem = words.trim_start_matches(not_alphanumeric);
    let stem = stem[..stem.len().min(STEM)].trim_end_matches(not_alphanumeric);
    let hash = sha256_half(name);
    format!(
        "{}{SEPARATOR}{hash:0DIGEST_DIGITS$x}",
        if stem.is_empty() { "user" } else { stem }
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn mapped_ids_are_frozen() {
        for (name, id) in [
            (
                "a@example.com",
                "a-example.com--08168cd80dfd534ab0f10af10f1303fe",
            ),
            ("auth0|1", "auth0-1--b03e5d4509cd37476db38fb76f9b5b3c"),
            ("@alice", "alice--5a1fff547b9dafdc95c1938a41e8951b"),
            (
                "system:serviceaccount:agents:planner",
                "system-serviceaccount-agents-planner--5dc8c12f5a8e218c486f3fcf6621a91c",
            ),
            ("Zoë O'Neil", "Zo-O-Neil--5b7652dd78e957c599c73e3e93805034"),
            ("名前", "user--7ec26292414bccefa35290004928d8cf"),
        ] {
            assert_eq!(Profile::MemoryCore.map(name), Ok(Some(id.to_owned())));
        }
    }

    #[test]
    fn reserved_and_imitated_ids_are_refused_with_or_without_mapping() {
        for profile in [Profile::MemoryCore, Profile::MemoryCoreUnmapped] {
            for name in ["shared", "system", &mapped("a@example.com")] {
                assert!(profile.map(name).is_err(), "{name}");
            }
            for name in [
                "alice.b_c-d",
                "alice--cafe",
                &format!("alice--{}", "z".repeat(DIGEST_DIGITS)),
            ] {
                assert_eq!(profile.map(name), Ok(None));
            }
        }
        assert_eq!(Profile::MemoryCoreUnmapped.map("a@example.com"), Ok(None));
        assert!(Profile::MemoryCoreUnmapped.map("@alice").is_err());
    }

    #[test]
    fn knowledge_base_has_memory_cores_ids_and_reserves_its_shared_tenant() {
        let name = "a@example.com";
        assert_eq!(
            Profile::KnowledgeBase.map(name),
            Profile::MemoryCore.map(name)
        );
        assert_eq!(Profile::KnowledgeBaseUnmapped.map(name), Ok(None));
        assert!(Profile::KnowledgeBase.map("neo-shared").is_err());
        for name in ["neo-shared", "@neo-shared"] {
            assert!(Profile::KnowledgeBaseUnmapped.map(name).is_err());
        }
    }

    #[test]
    fn an_id_inside_another_sources_prefix_is_refused() {
        let names = NamingRules {
            prefixes: vec!["gl.".into()],
            profile: None,
        };
        assert_eq!(names.assign("", "gl.bob"), Err(Refusal::UnusableIdentity));
        assert_eq!(names.assign("", "GL.bob"), Err(Refusal::UnusableIdentity));
        assert_eq!(names.assign("gl.", "gl.bob"), Ok(None));
        assert_eq!(names.assign("", "glen"), Ok(None));
    }

    #[test]
    fn only_a_profile_needs_a_user() {
        let names = |profile| NamingRules {
            prefixes: Vec::new(),
            profile,
        };
        assert_eq!(names(None).assign("", ""), Ok(None));
        assert_eq!(
            names(Some(Profile::MemoryCore)).assign("", ""),
            Err(Refusal::UnusableIdentity)
        );
        assert_eq!(
            names(Some(Profile::MemoryCore)).assign("", "alice"),
            Ok(None)
        );
    }

    proptest! {
        #![proptest_config(crate::base::test_support::seeded())]

        #[test]
        fn a_mapped_id_fits_memory_core_and_cannot_be_claimed(name in "\\PC{1,300}") {
            let id = mapped(&name);
            prop_assert!(fits_memory_core(&id));
            prop_assert!(Profile::MemoryCore.map(&id).is_err());
        }
    }
}
