mod following;
mod formats;
mod lifecycle;
mod terms;

use std::fs;
use std::path::PathBuf;

use super::*;
use crate::identity::token::Token;
use crate::identity::verifier::{Verdict, Verifier};

/// A registry in a folder of its own, and a verifier that follows it.
struct Site {
    folder: tempfile::TempDir,
    registry: Registry,
    verifier: SeatVerifier,
}

impl Site {
    fn new() -> Self {
        Self::of_plane("local")
    }

    fn of_plane(plane: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let registry = Registry::file(folder.path().join("registry.json"), plane).unwrap();
        let registry = registry.tokens_dir(folder.path().join("tokens"));
        Self {
            verifier: SeatVerifier::new(&registry).unwrap(),
            folder,
            registry,
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn read(&self) -> String {
        fs::read_to_string(self.path("registry.json")).unwrap()
    }

    fn write(&self, content: impl AsRef<[u8]>) {
        fs::write(self.path("registry.json"), content).unwrap();
    }

    async fn mint(&self, name: &str) -> String {
        self.registry.mint([name]).await.unwrap()[0]
            .expose_token()
            .to_owned()
    }

    /// The verdict on the registry as it is now.
    async fn verdict(&self, token: &str) -> String {
        self.verifier.follower.catch_up().await;
        verdict(&self.verifier, token).await
    }
}

/// The seat's name, or the refusal's.
async fn verdict(verifier: &SeatVerifier, token: &str) -> String {
    match verifier.verify(&Token::new(token)).await {
        Verdict::Valid(seat) => seat.login().to_owned(),
        Verdict::Invalid(refusal) | Verdict::Unavailable(refusal) => refusal.reason().to_owned(),
        Verdict::NotMine => "not mine".to_owned(),
    }
}
