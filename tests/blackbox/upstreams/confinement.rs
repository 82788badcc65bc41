//! What a stdio server may read and write, its home, and what `check` and `doctor` say of its sandbox.

use std::os::unix::fs::{PermissionsExt, symlink};

use super::*;

/// A server that runs the shell command in each call's `run`, and answers with its status and output.
const SHELL_SERVER: &str = r#"
while read -r line; do
  id=$(printf %s "$line" | sed -n 's/.*"id":\("[^"]*"\|[0-9]*\).*/\1/p')
  case $line in
    *'"initialize"'*) result='{"protocolVersion":"2025-06-18","capabilities":{},"serverInfo":{"name":"sh","version":"1"}}' ;;
    *'"tools/list"'*) result='{"tools":[]}' ;;
    *'"run":"'*)
      command=${line#*\"run\":\"}
      output=$(eval "${command%%\"*}" </dev/null)
      result="{\"content\":[],\"status\":$?,\"output\":\"$(printf %s "$output" | tr '\n"\\\0' ' ')\"}" ;;
    *) [ -z "$id" ] || echo "{\"jsonrpc\":\"2.0\",\"id\":$id,\"error\":{\"code\":-32601,\"message\":\"no\"}}"; continue ;;
  esac
  printf '{"jsonrpc":"2.0","id":%s,"result":%s}\n' "$id" "$result"
done
"#;
const ROUTE: &str = "[[route]]\npath = '/mcp'\ncommand = ['/bin/sh', 'server.sh']\n";
const ALICE: &str = "2bd806c97f0e00af1a1fc3328fa763a9";

/// A folder whose configuration has the shell server, with these keys in `[route.process]`.
fn folder_with(keys: &str) -> Folder {
    let folder = Folder::with_config(&format!("{ROUTE}[route.process]\n{keys}\n{SEATS}"));
    folder.write("server.sh", SHELL_SERVER);
    folder
}

/// Serves `folder`, and returns the gateway with clients for the seats alice and bob.
async fn serve(folder: &Folder) -> (Gateway, Client, Client) {
    let alice = folder.mint("alice").await;
    let bob = folder.mint("bob").await;
    let gateway = folder.serve().await;
    let alice = Client::new(&gateway, alice);
    let bob = Client::new(&gateway, bob);
    (gateway, alice, bob)
}

/// Runs `command` in the server of `client`, and returns its output if it succeeds. It must hold no `"`.
async fn run(client: &Client, command: &str) -> Option<String> {
    let mut pending = client.begin(tool_call("sh", json!({"run": command})));
    let reply = pending.next().await;
    let status = reply["result"]["status"].as_u64();
    assert!(status.is_some(), "{reply}");
    if status != Some(0) {
        return None;
    }
    Some(reply["result"]["output"].as_str().unwrap().to_owned())
}

async fn can_read(client: &Client, folder: &Folder, name: &str) -> bool {
    let path = folder.path(name);
    assert!(path.exists(), "{name} should exist");
    let command = format!("cat {} >/dev/null", path.display());
    run(client, &command).await.is_some()
}

async fn refusal_of_check(folder: &Folder) -> String {
    let done = folder.run(&["check", "--offline"]).await;
    assert_eq!(done.status, Some(2), "{done:?}");
    done.stderr
}

#[tokio::test]
async fn without_home_each_caller_has_a_lasting_home_and_none_reads_anothers_or_the_gateways_files()
{
    let folder = folder_with("");
    let (gateway, alice, bob) = serve(&folder).await;
    let home = run(&alice, "echo mine >note; pwd").await.unwrap();
    assert_eq!(run(&bob, "cat note").await, None);
    assert_eq!(run(&alice, "echo $HOME").await.unwrap(), home);
    // Users store this name: the route's path and the start of its SHA-256, then the user's.
    let stored = folder.path(&format!("homes/mcp-88fe637b/{ALICE}"));
    assert_eq!(stored.canonicalize().unwrap(), std::path::Path::new(&home));
    assert_eq!(
        stored.metadata().unwrap().permissions().mode() & 0o777,
        0o700
    );

    let temporary = run(&alice, "echo mine >$TMPDIR/note; echo $TMPDIR").await;
    let temporary = temporary.unwrap();
    for place in [&home, &temporary] {
        for attempt in [
            "cat X/note",
            "ls X",
            "touch X/new",
            "rm X/note",
            "ln X/note l",
        ] {
            let attempt = attempt.replace('X', place);
            assert_eq!(run(&bob, &attempt).await, None, "{attempt}");
        }
    }
    for name in ["seatgate.toml", "seatgate.secret", "tokens/alice.token"] {
        assert!(!can_read(&bob, &folder, name).await, "{name}");
    }

    run(&alice, "(sleep 1; kill $$) >/dev/null 2>&1 &").await;
    eventually("the temporary folder is deleted", async || {
        !std::path::Path::new(&temporary).exists()
    })
    .await;
    drop(gateway);
    let gateway = folder.serve().await;
    let alice = Client::new(&gateway, alice.token);
    assert_eq!(run(&alice, "cat note").await.unwrap(), "mine");
}

#[tokio::test]
async fn a_home_that_the_last_release_made_is_still_the_callers() {
    let folder = folder_with("home = 'homes'");
    folder.write(&format!("homes/{ALICE}/memory.jsonl"), "kept");
    let (_gateway, alice, bob) = serve(&folder).await;
    let both = "echo more >>memory.jsonl; cat $HOME/memory.jsonl";
    assert_eq!(run(&alice, both).await.unwrap(), "keptmore");
    assert_eq!(run(&bob, both).await.unwrap(), "more");
}

#[tokio::test]
async fn a_process_cannot_read_the_environment_of_another_callers() {
    let folder = folder_with("");
    let (_gateway, alice, bob) = serve(&folder).await;
    let pid = run(&alice, "echo $$").await.unwrap();
    let own = run(&alice, &format!("cat /proc/{pid}/environ")).await;
    assert!(own.unwrap().contains("SEATGATE_USER=alice"));
    assert_eq!(run(&bob, &format!("cat /proc/{pid}/environ")).await, None);
    assert_eq!(run(&bob, &format!("kill -0 {pid}")).await, None);
}

#[tokio::test]
async fn a_server_and_its_children_are_nicer_than_the_gateway() {
    let own = rustix::process::getpriority_process(None).unwrap();
    for (keys, steps) in [("", 10), ("sandbox = 'off'", 10), ("nice = 0", 0)] {
        let folder = folder_with(keys);
        let (_gateway, alice, _) = serve(&folder).await;
        let expected = (own + steps).min(19);
        assert_eq!(run(&alice, "nice").await, Some(expected.to_string()));
    }
    let refusal = refusal_of_check(&folder_with("nice = 20")).await;
    assert!(refusal.contains("from 0 to 19"), "{refusal}");
}

#[tokio::test]
async fn beside_the_configuration_a_server_sees_its_code_and_nothing_else() {
    let folder = folder_with("dir = '.'\n[audit]\npath = 'audit.jsonl'");
    let code = ["helper.py", "lib/part.txt", "node_modules/a/index.js"];
    let other = [".env", "backup.sqlite", "seatgate.toml.bak", "old/token"];
    for name in code.iter().chain(&other) {
        folder.write(name, "text");
    }
    symlink(folder.path("seatgate.toml"), folder.path("link.py")).unwrap();
    let (_gateway, alice, _) = serve(&folder).await;
    for name in code {
        assert!(can_read(&alice, &folder, name).await, "{name}");
    }
    let private = ["seatgate.toml", "link.py", "registry.json", "audit.jsonl"];
    for name in other.iter().chain(&private) {
        assert!(!can_read(&alice, &folder, name).await, "{name}");
    }
    assert_eq!(run(&alice, "ls tokens").await, None);
    assert_eq!(run(&alice, "touch new").await, None);
}

#[tokio::test]
async fn secrets_and_trails_inside_the_programs_folder_are_left_out_of_it() {
    let folder = folder_with(
        "dir = 'app'\nsecret_files.KEY = 'app/keys/api.key'\n[audit]\npath = 'app/audit.jsonl'",
    );
    folder.write("app/server.sh", SHELL_SERVER);
    let open = ["app/data.txt", "app/keys/public.pem", "app/audit-tool"];
    let closed = [
        "app/audit.jsonl.1",
        "app/audit-2026.jsonl",
        "app/keys/api.key~",
    ];
    for name in open.iter().chain(&closed) {
        folder.write(name, "text");
    }
    // As in a Kubernetes volume, the secret is a link into a folder beside it.
    folder.write(
        "app/keys/..data/api.key",
        "\u{feff}first line\r\nsecond\r\n",
    );
    symlink("..data/api.key", folder.path("app/keys/api.key")).unwrap();
    let (gateway, alice, _) = serve(&folder).await;
    for name in open {
        assert!(can_read(&alice, &folder, name).await, "{name}");
    }
    for name in closed
        .iter()
        .chain(&["app/keys/api.key", "app/audit.jsonl"])
    {
        assert!(!can_read(&alice, &folder, name).await, "{name}");
    }
    let length = run(&alice, "echo ${#KEY}").await.unwrap();
    assert_eq!(length, "first line\nsecond".len().to_string());
    assert!(!gateway.log().contains("first line"));
}

#[tokio::test]
async fn a_secret_that_a_reload_adds_to_a_readable_folder_ends_the_processes_that_could_read_it() {
    let folder = folder_with("dir = 'app'");
    folder.write("app/server.sh", SHELL_SERVER);
    let (gateway, alice, _) = serve(&folder).await;
    let first = run(&alice, "echo $$").await;
    let config = folder.read("seatgate.toml");
    let reload_with_secret = async |name: &str, reloads: usize| {
        folder.write(name, "a secret of more than thirty-two bytes");
        let key = format!("previous_secret_file = '{name}'");
        folder.write("seatgate.toml", format!("{key}\n{config}"));
        eventually("it has reloaded", async || {
            gateway.events("reloaded the configuration").len() >= reloads
        })
        .await;
    };
    reload_with_secret("keys/old.key", 1).await;
    assert_eq!(run(&alice, "echo $$").await, first);
    reload_with_secret("app/old.key", 2).await;
    assert!(!can_read(&alice, &folder, "app/old.key").await);
}

#[tokio::test]
async fn read_and_write_open_what_they_name_and_off_opens_everything() {
    for (keys, is_open) in [
        ("read = ['handbook']\nwrite = ['drop']", false),
        ("sandbox = 'off'", true),
    ] {
        let folder = folder_with(keys);
        for name in ["handbook/page", "drop/page", "other/page"] {
            folder.write(name, "text");
        }
        let (_gateway, alice, _) = serve(&folder).await;
        let write = async |name: &str| {
            let command = format!("echo new >{}", folder.path(name).display());
            run(&alice, &command).await.is_some()
        };
        assert!(can_read(&alice, &folder, "handbook/page").await);
        assert!(write("drop/page").await && write("drop/new").await);
        assert_eq!(write("handbook/page").await, is_open);
        assert_eq!(can_read(&alice, &folder, "other/page").await, is_open);
    }
}

#[tokio::test]
async fn a_link_that_a_server_leaves_opens_nothing_at_its_next_start() {
    let folder = folder_with("read = ['drop/inbox']\nwrite = ['drop', 'drop/outbox']");
    folder.write("drop/inbox/page", "text");
    folder.write("drop/outbox/page", "text");
    let (_gateway, alice, bob) = serve(&folder).await;
    let relink = format!(
        "cd {}; rm -r inbox outbox; ln -s .. inbox; ln -s ../tokens outbox",
        folder.path("drop").display()
    );
    run(&alice, &relink).await.unwrap();
    for name in ["seatgate.toml", "tokens/alice.token"] {
        assert!(!can_read(&bob, &folder, name).await, "{name}");
    }
}

#[tokio::test]
async fn no_right_comes_from_a_link_or_a_file_that_any_routes_server_could_have_made() {
    let folder = Folder::new();
    let data = Folder::new();
    let at = |name: &str| data.path(name).display().to_string();
    let closed = [
        "read",
        "write",
        "argument",
        "chain",
        "foreign",
        "script",
        "python/lib",
    ];
    for name in closed {
        data.write(&format!("closed/{name}/page"), "text");
    }
    data.write("closed/python/bin/python3", "");
    for name in [
        "drop/script",
        "drop/app/bin/tool",
        "other/page",
        "open/page",
    ] {
        data.write(name, "text");
    }
    // These two links are the operator's.
    symlink("open", data.path("current")).unwrap();
    symlink("drop/chain", data.path("alias")).unwrap();
    symlink("../closed/foreign", data.path("other/link")).unwrap();
    let arguments = ["drop/argument", "drop/script", "drop/app/bin/tool"].map(at);
    let [argument, script, tool] = &arguments;
    folder.write("server.sh", SHELL_SERVER);
    folder.configure(&format!(
        "[[route]]\npath = '/mcp'\ncommand = ['/bin/sh', 'server.sh', {argument:?}, {script:?}, {tool:?}]\n\
         process = {{ read = {:?}, write = {:?} }}\n\
         [[route]]\npath = '/other'\ncommand = ['/bin/cat']\nprocess = {{ write = [{:?}] }}\n{SEATS}",
        ["drop/read", "drop/root", "alias", "other/link", "current"].map(at),
        ["drop", "drop/write"].map(at),
        at("other"),
    ));
    let (_gateway, alice, bob) = serve(&folder).await;
    let plant = format!(
        "cd {}; for n in read write argument chain; do ln -s ../closed/$n $n; done; ln -s / root; \
         echo '#!{}' >script; echo home = {} >app/pyvenv.cfg; chmod +x script app/bin/tool",
        at("drop"),
        at("closed/script/page"),
        at("closed/python/bin"),
    );
    run(&alice, &plant).await.unwrap();
    for name in closed {
        let page = format!("closed/{name}/page");
        assert!(!can_read(&bob, &data, &page).await, "{name}");
    }
    assert!(can_read(&bob, &data, "current/page").await);

    let checked = folder.run(&["check", "--offline"]).await;
    assert_eq!(checked.status, Some(0), "{checked:?}");
    assert!(
        checked.stderr.contains("a server could have made"),
        "{checked:?}"
    );
}

#[tokio::test]
async fn a_server_does_not_get_a_descriptor_that_the_gateway_inherited() {
    let folder = folder_with("");
    let token = folder.mint("alice").await;
    let serve = folder.command(&[]).as_std().get_program().to_owned();
    let mut command = tokio::process::Command::new("/bin/sh");
    command
        .args(["-c", "exec $0 serve 7<seatgate.toml"])
        .arg(serve)
        .current_dir(folder.path(""))
        .env_clear()
        .kill_on_drop(true)
        .stdout(std::process::Stdio::piped())
        .stderr(std::process::Stdio::piped());
    let gateway = folder.start(&mut command).await;
    let alice = Client::new(&gateway, token);
    assert_eq!(run(&alice, "test -e /proc/$$/fd/7").await, None);
}

#[tokio::test]
async fn a_servers_variables_do_not_act_before_it_is_confined() {
    // With these, glibc's loader writes a file beside the home. Only an unconfined process could.
    let keys = "env.LD_DEBUG = 'files'\nenv.LD_DEBUG_OUTPUT = '{home}/../loaded'";
    let folder = folder_with(keys);
    folder.write("server.sh", "touch started");
    let (_gateway, alice, _) = serve(&folder).await;
    assert_eq!(alice.refusal(work()).await.0, 502);
    let homes = folder.path("homes/mcp-88fe637b");
    assert!(homes.join(ALICE).join("started").exists());
    assert_eq!(homes.read_dir().unwrap().count(), 1);
}

#[tokio::test]
async fn a_program_gets_the_installation_that_it_belongs_to_and_not_what_lies_around_that() {
    let script = |path: &str| format!("#!/bin/sh\nexec /bin/sh {path}\n");
    for (program, server, marker, neighbour) in [
        ("nvm/v24/bin/node", "nvm/v24/lib/server", "", "nvm/alias"),
        (
            ".local/bin/tool",
            ".local/lib/server",
            "",
            ".local/share/keyring",
        ),
        ("pyenv/shims/python", "pyenv/versions/3/server", "", "notes"),
        (
            "env/bin/tool",
            "env/share/server",
            "env/conda-meta/history",
            "notes",
        ),
        ("venv/bin/tool", "venv/server", "venv/pyvenv.cfg", "notes"),
        ("node_modules/a/cli", "node_modules/b/server", "", "notes"),
        (
            "app/dist/main.js",
            "app/data/server",
            "app/package.json",
            "notes",
        ),
    ] {
        let installed = Folder::new();
        let path = installed.path(program);
        installed.write(program, script(installed.path(server).to_str().unwrap()));
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o755)).unwrap();
        installed.write(server, SHELL_SERVER);
        installed.write(neighbour, "text");
        if !marker.is_empty() {
            installed.write(marker, "");
        }
        let route = format!("[[route]]\npath = '/mcp'\ncommand = [{path:?}]\n{SEATS}");
        let (_gateway, alice, _) = serve(&Folder::with_config(&route)).await;
        assert!(!can_read(&alice, &installed, neighbour).await, "{program}");
    }
}

#[tokio::test]
async fn check_refuses_a_read_or_write_that_holds_something_private() {
    let rest = "secret_files.KEY = 'keys/api.key'\n[audit]\npath = 'logs/audit.jsonl'";
    for path in [
        "/",
        ".",
        "seatgate.toml",
        "registry.json",
        "tokens",
        "keys",
        "link",
        "logs",
        "logs/audit.jsonl.1",
        "homes",
        "homes/another/folder",
        "/var/run",
        std::env::temp_dir().to_str().unwrap(),
    ] {
        for key in ["read", "write"] {
            let folder = folder_with(&format!("{key} = [{path:?}]\n{rest}"));
            folder.write("keys/api.key", "hush-hush");
            symlink("keys", folder.path("link")).unwrap();
            let message = refusal_of_check(&folder).await;
            assert!(message.contains("which would open"), "{path}: {message}");
        }
    }
}

#[tokio::test]
async fn check_refuses_a_write_that_holds_a_tool_lock() {
    let folder = Folder::with_config(&format!(
        "[[route]]\npath = '/mcp'\ncommand = ['cat']\ntools_lock = 'drop/tools.json'\n\
         [route.process]\nwrite = ['drop']\nnetwork = 'none'\n{SEATS}"
    ));
    folder.write("drop/tools.json", r#"{"version": 1, "tools": []}"#);
    let message = refusal_of_check(&folder).await;
    assert!(message.contains("which would open"), "{message}");
}

#[tokio::test]
async fn check_refuses_a_path_that_starts_with_a_tilde() {
    for keys in [
        "home = '~/x'",
        "dir = '~'",
        "read = ['~/x']",
        "write = ['~alice/x']",
    ] {
        let message = refusal_of_check(&folder_with(keys)).await;
        assert!(
            message.contains("~: write the full path"),
            "{keys}: {message}"
        );
    }
}

#[tokio::test]
async fn check_refuses_a_network_that_reaches_a_server_which_takes_no_credential() {
    let http = "[[route]]\npath = '/other'\nupstream = 'http://127.0.0.1:3001/mcp'";
    let https = "[[route]]\npath = '/other'\nupstream = 'https://wiki.invalid/mcp'";
    let redis = "[redis]\nurl = 'redis://127.0.0.1:6390'";
    for (keys, other, credential) in [
        ("network = 'any'", http, "upstream_bearer_file = 'key'"),
        ("ports = [3001]", http, "upstream_bearer_file = 'key'"),
        ("", https, "upstream_bearer_file = 'key'"),
        ("network = 'any'", redis, "password_file = 'key'"),
        (
            "network = ['*']\nports = [6390]",
            redis,
            "password_file = 'key'",
        ),
    ] {
        let message = refusal_of_check(&folder_with(&format!("{keys}\n{other}"))).await;
        assert!(message.contains("takes no credential"), "{keys}: {message}");
        for allowed in [
            format!("{keys}\n{other}\n{credential}"),
            format!("network = ['*']\n{other}"),
        ] {
            let folder = folder_with(&allowed);
            folder.write("key", "hush");
            let config = folder.read("seatgate.toml");
            folder.write("secret", "a secret of more than thirty-two bytes");
            folder.write("seatgate.toml", format!("secret_file = 'secret'\n{config}"));
            let done = folder.run(&["check", "--offline"]).await;
            assert_eq!(done.status, Some(0), "{allowed}: {done:?}");
        }
    }
}

#[tokio::test]
async fn mistakes_in_the_sandboxs_keys_are_refused_with_the_fix() {
    for (keys, text) in [
        ("network = 'example.com'", "a list of hosts"),
        ("network = ['https://example.com']", "no scheme"),
        ("network = 'none'\nsandbox = 'off'", "drop one"),
        ("sandbox = 'on'", "required"),
        ("ports = [0]", "nonzero"),
        ("[limits]\nprocess_memory = 512", "give its unit"),
        ("write = ['{home}/a']", "always open"),
        ("home = 'server.sh/homes'", "no home can be made"),
        ("secret_files.KEY = 'hush'", "does not exist"),
        ("secret_files.KEY = 'empty'", "must hold the value"),
        ("secret_files.SEATGATE_USER = 'empty'", "cannot be set"),
        ("secret_files.KEY = 'empty'\nenv.KEY = 'a'", "set twice"),
    ] {
        let folder = folder_with(keys);
        folder.write("empty", "\n");
        let message = refusal_of_check(&folder).await;
        assert!(
            message.contains(text) && !message.contains("hush"),
            "{keys}: {message}"
        );
    }
}

#[tokio::test]
async fn doctor_names_the_cause_when_a_server_cannot_find_its_folder_its_program_or_its_script() {
    let in_one_string = Folder::with_config(&format!(
        "[[route]]\npath = '/mcp'\ncommand = ['sh server.sh']\n{SEATS}"
    ));
    for (folder, text) in [
        (folder_with("dir = 'absent'"), "absent, is not a folder"),
        (folder_with("home = '.'"), "server.sh, which no server gets"),
        (in_one_string, "an entry of its own in `command`"),
    ] {
        let report = folder.run(&["doctor"]).await;
        assert_eq!(report.status, Some(1), "{report:?}");
        assert!(report.stdout.contains(text), "{report:?}");
    }
}

#[tokio::test]
async fn dev_turns_the_sandbox_off_and_says_so() {
    let folder = folder_with("");
    let mut dev = folder.command(&[
        "dev",
        "--listen",
        "127.0.0.1:0",
        "--",
        "/bin/sh",
        "server.sh",
    ]);
    let gateway = folder.start(&mut dev).await;
    let token = folder
        .read(".seatgate/tokens/agent.token")
        .trim()
        .to_owned();
    assert!(can_read(&Client::new(&gateway, token), &folder, "seatgate.toml").await);
    for setting in [r#"sandbox = "off""#, "client_roots = true"] {
        assert!(folder.read(".seatgate/seatgate.toml").contains(setting));
        assert!(gateway.stdout().contains(setting), "{}", gateway.stdout());
    }
}
