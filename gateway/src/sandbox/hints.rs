//! Recognises the sandbox's denials in a server's error output, and names the key that lifts them.

use super::Sandbox;
use super::network::Network;

const DENIED: [&str; 4] = [
    "eacces",
    "permission denied",
    "access denied",
    "unable to open database file",
];
const NO_DNS: [&str; 7] = [
    "eai_again",
    "enotfound",
    "name or service not known",
    "name resolution",
    "could not resolve host",
    "dns error",
    "dial udp",
];
const CONNECTING: [&str; 4] = ["connect", "dial tcp", "socket", "urlopen"];
const LISTENING: [&str; 2] = ["listen", "bind"];
/// How HTTP clients report the proxy's 403.
const PROXY_REFUSAL: [&str; 2] = ["forbidden", "tunnel"];
const MISSING_CODE: [&str; 3] = ["cannot find module", "no module named", "can't open file"];

const OPEN_NETWORK: &str = "the sandbox limits the network: in [route.process], add the port to `ports`, or \
                            set `network` to a list of hosts or to \"any\"";
const USE_PROXY: &str = "with a list in `network`, the server has no DNS and must use HTTPS_PROXY: if it cannot, \
                         set network = \"https\" or add the port to `ports` in [route.process]";
const LIST_HOST: &str = "the gateway's proxy may have refused a host: add it to `network` in [route.process]; the \
                         gateway's log names each host that it refuses";
const OPEN_UNNAMED: &str = "the sandbox may be in the way: in [route.process], a connection needs its port in \
                            `ports`, listening needs network = \"any\", and Python's multiprocessing needs \
                            \"/dev/shm\" in `write`";
const OPEN_LISTENING: &str = "the sandbox lets a server listen on a port only with network = \"any\" in \
                              [route.process], and on a Unix socket only from Linux 7.1";
const OPEN_FILES: &str = "the sandbox may be in the way: in [route.process], add the path to `read` or `write`, \
                          or a TCP port to `ports`; sandbox = \"off\" shows whether it is the cause";
const OPEN_CODE: &str = "the working folder is the caller's home, and the sandbox shows only the program's own \
                         code: keep the server in a folder apart from the configuration, and name that folder \
                         in `dir` or `read` of [route.process]";
const NO_PROGRAM: &str = "install the program in the gateway's PATH or give its full path, and give each argument an \
                          entry of its own in `command`";
const MOVING: &str = "the sandbox refuses to move or link a file from a folder that is not in `write`, and before \
                      Linux 5.19 between any two folders";

impl Sandbox {
    /// Returns what to change if `line` of a server's stderr reports something that this sandbox denies.
    pub fn hint(&self, line: &str) -> Option<&'static str> {
        let line = line.to_ascii_lowercase();
        let mentions = |words: &[&str]| words.iter().any(|word| line.contains(word));
        let network_fix = match self.network {
            Network::Any => None,
            Network::Hosts(_) => Some(USE_PROXY),
            Network::None | Network::Https => Some(OPEN_NETWORK),
        };
        if line.starts_with("seatgate: cannot start ") && line.contains("no such file") {
            return Some(NO_PROGRAM);
        }
        if mentions(&NO_DNS) && self.network != Network::Https {
            return network_fix;
        }
        if mentions(&PROXY_REFUSAL) && matches!(self.network, Network::Hosts(_)) {
            return Some(LIST_HOST);
        }
        if mentions(&MISSING_CODE) {
            return Some(OPEN_CODE);
        }
        if line.contains("cross-device link") {
            return Some(MOVING);
        }
        // Node.js repeats an error's code on a later line, which does not say what was denied.
        if !mentions(&DENIED) || line.trim_start().starts_with("code: ") {
            return None;
        }
        // Python adds the path if the call had one.
        if line.ends_with("[errno 13] permission denied") {
            return Some(OPEN_UNNAMED);
        }
        // A path may hold any word, so a line that quotes one is taken to be about that file.
        let quotes_path = line.contains("'/") || line.contains("\"/");
        if !quotes_path && mentions(&LISTENING) {
            return Some(OPEN_LISTENING);
        }
        if !quotes_path && mentions(&CONNECTING) && network_fix.is_some() {
            return network_fix;
        }
        Some(OPEN_FILES)
    }
}
