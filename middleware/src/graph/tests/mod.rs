//! The graph's behaviour, on real files.

mod binding;
mod files;
mod isolation;
mod mail;
mod operating;

use std::path::PathBuf;

use rusqlite::Connection;
use serde_json::{Value, json};

use super::*;
use crate::identity::principal::Principal;
use crate::identity::{Identity, IdentityInner};

/// A graph in a temporary folder, whose source `sso` is provisioned.
struct World {
    graph: Graph,
    folder: tempfile::TempDir,
}

impl World {
    fn new(policy: ReplyPolicy) -> Self {
        Self::restored("", policy)
    }

    fn restored(sql: &str, policy: ReplyPolicy) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("graph.sqlite");
        Connection::open(&path).unwrap().execute_batch(sql).unwrap();
        Self {
            graph: Graph::open(path).unwrap().reply_policy(policy),
            folder,
        }
    }

    fn path(&self) -> PathBuf {
        self.folder.path().join("graph.sqlite")
    }

    fn db(&self) -> Connection {
        Connection::open(self.path()).unwrap()
    }

    fn layer(&self) -> BindLayer {
        BindLayer::new(&self.graph).auto_provision(["sso"])
    }

    async fn join(&self, name: &str) -> Tenant {
        let mut identity = person(name);
        identity.bind(self.layer().bind(&identity).await.unwrap().unwrap());
        identity.into()
    }

    async fn send(&self, from: &Tenant, to: &str) -> Result<String, Error> {
        let decision = self.graph.check_send(from, to).await;
        let sent = self
            .graph
            .send(from, Draft::new(to, "subject", "body"))
            .await;
        assert_eq!(decision, sent.clone().map(drop));
        sent.map(|mail| mail.message_id)
    }

    async fn list(&self, reader: &Tenant, query: MailQuery) -> Result<Vec<String>, Error> {
        Ok(self
            .graph
            .messages(reader, query)
            .await?
            .items
            .into_iter()
            .map(|mail| mail.message_id)
            .collect())
    }

    async fn inbox(&self, reader: &Tenant, owner: &str) -> Result<Vec<String>, Error> {
        let listed = self
            .list(
                reader,
                MailQuery {
                    owner: Some(owner.into()),
                    ..MailQuery::default()
                },
            )
            .await;
        assert_eq!(
            self.graph.check_read(reader, owner).await,
            listed.clone().map(drop)
        );
        listed
    }

    fn seed(&self, seed: Value) -> Result<Seeded, Error> {
        serde_json::from_value::<Seed>(seed)
            .unwrap()
            .apply(self.path())
    }

    fn node(&self, id: &str) -> Value {
        let sql = "SELECT data FROM Nodes WHERE id = ?";
        serde_json::from_str(
            &self
                .db()
                .query_row(sql, [id], |row| row.get::<_, String>(0))
                .unwrap(),
        )
        .unwrap()
    }

    fn count(&self, rows: &str) -> i64 {
        self.db()
            .query_row(&format!("SELECT count(*) FROM {rows}"), [], |row| {
                row.get(0)
            })
            .unwrap()
    }

    /// Every write to a node or an edge adds to it.
    fn writes(&self) -> i64 {
        self.count("GraphLog")
    }
}

fn person(name: &str) -> Identity {
    identity(
        "sso",
        Principal::new("https://sso.example", format!("id-{name}"), name),
    )
}

fn identity(source: &str, principal: Principal) -> Identity {
    Identity::new(IdentityInner {
        principal,
        source: "oidc",
        source_name: source.into(),
        prefixed: None,
        mapped: None,
        node_id: None,
        route_scopes: None,
    })
}

fn grant(grantee: &str, scope: &str, granter: &str) -> Value {
    json!({"grantee": grantee, "granter": granter, "scope": scope})
}

fn is_unauthorized<T>(outcome: Result<T, Error>) -> bool {
    matches!(outcome, Err(Error::Unauthorized(_)))
}
