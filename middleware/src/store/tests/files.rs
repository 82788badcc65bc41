//! The backends that keep a table in a file.

use std::error::Error;
use std::fs;
use std::time::{Duration, SystemTime};

use super::*;
use crate::store::disk;
use crate::store::log::{Change, Progress};

#[tokio::test]
async fn a_document_is_replaced_only_if_it_is_still_as_it_was_read() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("new/document.json");
    let table = Table::document_in_file(&path);
    assert_eq!(table.document().await, Ok(None));
    for (old, new, is_replaced) in [
        (Some("0"), "1", false),
        (None, "2", true),
        (None, "3", false),
        (Some("2"), "4", true),
        (Some("2"), "2", false),
        (Some("4"), "4", true),
    ] {
        let receipt = table.replace_document(old.map(Into::into), new.into());
        assert_eq!(receipt.await.unwrap().is_some(), is_replaced, "{new}");
    }
    assert_eq!(fs::read_to_string(&path).unwrap(), "4");

    let too_large = vec![b' '; (64 << 20) + 1].into();
    let error = table.replace_document(Some("4".into()), too_large).await;
    assert_eq!(error.unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[cfg(unix)]
#[tokio::test]
async fn a_replaced_document_keeps_its_mode_and_its_symbolic_link() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("document.json");
    let link = folder.path().join("link.json");
    let table = Table::document_in_file(&path);
    drop(table.replace_document(None, "1".into()).await.unwrap());
    assert_eq!(disk::mode(&path), Some(0o600));

    fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
    symlink(&path, &link).unwrap();
    let table = Table::document_in_file(&link);
    let replaced = table.replace_document(Some("1".into()), "2".into()).await;
    assert!(replaced.unwrap().is_some());
    assert!(link.is_symlink());
    assert_eq!(fs::read_to_string(&path).unwrap(), "2");
    assert_eq!(disk::mode(&path), Some(0o640));
}

#[tokio::test]
async fn a_file_counts_as_unchanged_only_once_its_metadata_can_be_trusted() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("document.json");
    let table = Table::document_in_file(&path);
    let write = |content: &str, modified: SystemTime| {
        fs::write(&path, content).unwrap();
        let file = fs::File::options().write(true).open(&path).unwrap();
        file.set_modified(modified).unwrap();
    };
    let progress_since = async |known| {
        let now = table.position().await.unwrap();
        table.progress(&known, &now).await.unwrap()
    };
    let changed = Progress::Advanced(Change::AnyKey);
    let second = Duration::from_secs(1);
    // One second ahead, so that it is recent for longer on a busy machine.
    write("1", SystemTime::now() + second);
    assert_eq!(
        progress_since(table.position().await.unwrap()).await,
        changed
    );
    write("2", SystemTime::now() - 60 * second);
    let known = table.position().await.unwrap();
    assert_eq!(progress_since(known.clone()).await, Progress::Unchanged);
    write("3", SystemTime::now() - 120 * second);
    assert_eq!(progress_since(known).await, changed);
}

#[tokio::test]
async fn a_path_that_cannot_be_read_is_an_error_with_its_source() {
    let folder = tempfile::tempdir().unwrap();
    let error = Table::document_in_file(folder.path()).document().await;
    let error = error.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Io);
    assert!(error.to_string().contains("is not a file"), "{error}");
    assert!(disk::read(folder.path()).is_err());
    assert!(disk::remove(folder.path()).is_err());

    fs::write(folder.path().join("file"), "").unwrap();
    let table = Table::document_in_file(&folder.path().join("file/document.json"));
    let error = table.position().await.unwrap_err();
    assert!(error.source().unwrap().is::<std::io::Error>());
}

#[tokio::test]
async fn a_document_that_was_imported_by_hand_is_stamped_by_its_first_follower() {
    let backend = MemoryBackend::default();
    let table = backend.table();
    let is_stamped = || backend.snapshot().contains_key("stamp");
    assert_eq!(table.document_after(&Change::Untracked).await, Ok(None));
    backend.set("document", "1");
    table.document_after(&Change::AnyKey).await.unwrap();
    assert!(!is_stamped());
    let document = table.document_after(&Change::Untracked).await;
    assert_eq!(document, Ok(Some("1".into())));
    assert!(is_stamped());
}

#[cfg(feature = "sqlite")]
mod sqlite {
    use std::path::Path;

    use rusqlite::Connection;

    use super::*;
    use crate::base::error::ConfigErrorKind;
    use crate::store::sqlite::{Access, FileFormat, Migration, SqliteFile};

    const FORMAT: FileFormat = FileFormat {
        content: "things",
        setting: "things_file",
        application_id: 7,
        table: "things",
        has_write_ahead_log: true,
        migration: Some(Migration {
            tables: &["old", "older"],
            select: "SELECT name AS key, number AS value FROM old",
        }),
    };

    fn open(path: &Path, access: Access) -> Table {
        Table::new(SqliteFile::open(path, &FORMAT, access).unwrap(), "stamp")
    }

    fn run(path: &Path, sql: &str) {
        Connection::open(path).unwrap().execute_batch(sql).unwrap();
    }

    #[tokio::test]
    async fn it_gives_the_same_answers_as_the_backend_in_memory() {
        let folder = tempfile::tempdir().unwrap();
        let file = open(&folder.path().join("a/b.sqlite"), Access::ReadWrite);
        let memory = MemoryBackend::default().table();
        let many = (0..1200).map(|number| swap(&format!("b:{number}"), None, Some("é")));
        for swaps in [
            vec![swap("a", None, Some("1")), swap("c", None, Some("007"))],
            many.collect(),
            vec![swap("d", None, Some("1")), swap("a", Some("2"), None)],
            vec![swap("a", None, Some("2"))],
            vec![
                swap("c", Some("007"), Some("007")),
                swap("a", Some("1"), None),
            ],
        ] {
            let outcome = file.write_quietly(swaps.clone()).await;
            assert_eq!(outcome, memory.write_quietly(swaps).await);
            for prefix in ["", "b:", "b:11", "z", "~"] {
                assert_eq!(file.read_all(prefix).await, memory.read_all(prefix).await);
            }
        }
        assert_eq!(file.read_all("").await.unwrap().len(), 1201);
        assert_eq!(file.get("~writes").await, Ok(Some("3".into())));
        assert!(file.diagnose().await.is_empty());
    }

    #[tokio::test]
    async fn a_deleted_file_is_an_error_and_one_that_takes_its_place_is_opened() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("things.sqlite");
        let running = open(&path, Access::ReadWrite);
        for (value, is_noticed_between) in [("1", true), ("2", false)] {
            write_quietly(&running, "a", "old").await;
            for file in fs::read_dir(folder.path()).unwrap() {
                fs::remove_file(file.unwrap().path()).unwrap();
            }
            if is_noticed_between {
                let error = running.get("a").await.unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Missing);
                assert!(!path.exists());
            }
            let restored = open(&path, Access::ReadWrite);
            write_quietly(&restored, "a", value).await;
            assert_eq!(running.get("a").await, Ok(Some(value.into())));
        }
    }

    #[tokio::test]
    async fn a_write_waits_for_another_process_and_holds_up_no_read() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("things.sqlite");
        let table = open(&path, Access::ReadWrite);
        assert_eq!(disk::mode(&path), Some(0o600));
        let other = Connection::open(&path).unwrap();
        other
            .execute_batch("BEGIN IMMEDIATE; INSERT INTO things VALUES ('a', 'theirs')")
            .unwrap();

        let write = table.write_quietly(vec![swap("a", None, Some("ours"))]);
        let (outcome, ()) = tokio::join!(write, async {
            for _ in 0..5 {
                assert_eq!(table.get("a").await, Ok(None));
            }
            other.execute_batch("COMMIT").unwrap();
        });
        assert_eq!(outcome, Ok(Outcome::Conflict("a".into())));
    }

    #[tokio::test]
    async fn a_reader_creates_and_changes_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("things.sqlite");
        let reader = open(&path, Access::ReadOnly);
        assert!(reader.read_all("").await.unwrap().is_empty());
        let error = reader.begin_log().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(!path.exists());
    }

    #[tokio::test]
    async fn an_earlier_format_is_read_in_place_and_migrated_by_the_first_writer() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("things.sqlite");
        run(
            &path,
            "PRAGMA application_id = 7; CREATE TABLE old (name, number); CREATE TABLE older (x);
             INSERT INTO old VALUES ('a', 1)",
        );
        let before = fs::read(&path).unwrap();
        for access in [Access::ReadOnly, Access::ReadWrite, Access::ReadOnly] {
            assert_eq!(open(&path, access).get("a").await, Ok(Some("1".into())));
            if fs::read(&path).unwrap() == before {
                assert_eq!(access, Access::ReadOnly);
            }
        }
        let db = Connection::open(&path).unwrap();
        let sql = "SELECT group_concat(name) FROM sqlite_schema WHERE type = 'table'";
        let tables: String = db.query_row(sql, [], |row| row.get(0)).unwrap();
        assert_eq!(tables, "things");
    }

    #[test]
    fn an_earlier_release_cannot_create_its_tables_in_a_migrated_or_new_file() {
        let earlier = "PRAGMA application_id = 7; CREATE TABLE IF NOT EXISTS old (name, number);
                       CREATE TABLE IF NOT EXISTS older (x)";
        for is_migrated in [true, false] {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("things.sqlite");
            if is_migrated {
                run(&path, earlier);
            }
            for _ in 0..2 {
                open(&path, Access::ReadWrite);
                let db = Connection::open(&path).unwrap();
                assert!(db.execute_batch(earlier).is_err());
            }
        }
    }

    #[test]
    fn a_file_that_cannot_be_made_is_an_error_with_its_sources() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("file"), "").unwrap();
        let path = folder.path().join("file/things.sqlite");
        let opened = SqliteFile::open(&path, &FORMAT, Access::ReadWrite);
        let error = opened.err().unwrap();
        assert_eq!(error.kind(), ConfigErrorKind::Unavailable);
        let cause: &StoreError = error.source().unwrap().downcast_ref().unwrap();
        assert_eq!(cause.kind(), ErrorKind::Io);
        assert!(cause.source().unwrap().is::<std::io::Error>());
    }

    #[test]
    fn a_foreign_or_later_file_is_refused_and_left_alone() {
        let later = "PRAGMA application_id = 7; CREATE TABLE things (key, value);
                     INSERT INTO things VALUES ('format', '2')";
        for (sql, cause) in [
            (Some("CREATE TABLE other (x)"), "is not a file of things"),
            (None, "is not a file of things"),
            (Some(later), "upgrade"),
        ] {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("things.sqlite");
            match sql {
                Some(sql) => run(&path, sql),
                None => fs::write(&path, "x".repeat(4096)).unwrap(),
            }
            let before = fs::read(&path).unwrap();
            let opened = SqliteFile::open(&path, &FORMAT, Access::ReadWrite);
            let error = opened.err().unwrap();
            assert!(error.to_string().contains(cause), "{error}");
            assert_eq!(error.setting(), "things_file");
            assert_eq!(error.kind(), ConfigErrorKind::InvalidValue);
            assert_eq!(fs::read(&path).unwrap(), before);
        }
    }
}
