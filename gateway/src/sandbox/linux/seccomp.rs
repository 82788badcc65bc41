//! The seccomp filter, which denies what Landlock cannot govern on this kernel.
//!
//! A server has the gateway's uid, and so has every other caller's server. The filter closes the system calls
//! through which processes of one uid can reach each other, and the ways around Landlock's port rules.

use std::collections::BTreeMap;

use libc::{c_int, c_long};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, sock_filter,
};

use crate::sandbox::Rights;
use crate::sandbox::kernel::Kernel;
use crate::sandbox::network::Reach;

const ALWAYS_DENIED: &[c_long] = &[
    // io_uring opens sockets and sends without passing this filter.
    libc::SYS_io_uring_setup,
    libc::SYS_io_uring_enter,
    libc::SYS_io_uring_register,
    // Other processes' memory and descriptors.
    libc::SYS_ptrace,
    libc::SYS_process_vm_readv,
    libc::SYS_process_vm_writev,
    libc::SYS_pidfd_getfd,
    libc::SYS_perf_event_open,
    libc::SYS_bpf,
    // Leaving the process group, by which the gateway measures and ends a server.
    libc::SYS_setsid,
    libc::SYS_setpgid,
    // Watching a folder reveals the names in it, and Landlock does not govern that.
    libc::SYS_inotify_add_watch,
    libc::SYS_fanotify_init,
    // Keyrings, System V objects and message queues are shared by all processes of a uid.
    libc::SYS_add_key,
    libc::SYS_keyctl,
    libc::SYS_request_key,
    libc::SYS_shmget,
    libc::SYS_shmat,
    libc::SYS_shmctl,
    libc::SYS_msgget,
    libc::SYS_msgsnd,
    libc::SYS_msgrcv,
    libc::SYS_msgctl,
    libc::SYS_semget,
    libc::SYS_semop,
    libc::SYS_semtimedop,
    libc::SYS_semctl,
    libc::SYS_mq_open,
    libc::SYS_mq_unlink,
];

/// The bits of a socket's type that are not flags.
const SOCKET_TYPE_MASK: c_int = 0xf;
// libc lacks these on some targets. They are the same on x86-64 and AArch64.
const IOPRIO_WHO_PROCESS: c_int = 1;
const F_SETOWN_EX: c_int = 15;
const FIOSETOWN: c_int = 0x8901;
const SIOCSPGRP: c_int = 0x8902;
/// Set in the number of every system call of the x32 ABI.
const X32_BIT: u32 = 0x4000_0000;

/// A test of one argument of a system call, which is read as a 32-bit number.
#[derive(Clone, Copy)]
enum Argument {
    /// The argument's index, and a value that it has.
    Is(u8, c_int),
    /// The argument's index, and a value that it does not have.
    IsNot(u8, c_int),
    /// The argument's index, a mask, and the value of the bits in that mask.
    HasBits(u8, c_int, c_int),
}

use Argument::{HasBits, Is, IsNot};

/// For each system call, the cases in which it is denied. With no case, it is always denied.
#[derive(Default)]
struct Denials(BTreeMap<c_long, Vec<Vec<Argument>>>);

/// Installs the filter. A denied call fails with `EACCES`, as one that Landlock denies does.
pub(super) fn enforce(rights: &Rights, kernel: Kernel) -> anyhow::Result<()> {
    let own_pid = rustix::process::getpid().as_raw_pid();
    let mut denials = Denials::default();
    for call in ALWAYS_DENIED {
        denials.always(*call);
    }
    deny_control_of_others(&mut denials, own_pid);
    deny_sockets(&mut denials, rights, kernel);
    if !kernel.limits_signals() {
        deny_signals_to_others(&mut denials, own_pid);
    }
    if !kernel.limits_truncation() {
        deny_truncation(&mut denials);
    }
    let mut program = unavailable_calls(kernel);
    program.extend(denials.compile()?);
    Ok(seccompiler::apply_filter(&program)?)
}

/// Denies access to the limits, priority and CPUs of any other process. A pid of 0 means the caller.
fn deny_control_of_others(denials: &mut Denials, own_pid: c_int) {
    for call in [
        libc::SYS_prlimit64,
        libc::SYS_sched_setaffinity,
        libc::SYS_sched_setattr,
        libc::SYS_sched_setparam,
        libc::SYS_sched_setscheduler,
    ] {
        denials.when(call, &[IsNot(0, 0), IsNot(0, own_pid)]);
    }
    for (call, one_process) in [
        (libc::SYS_setpriority, libc::PRIO_PROCESS as c_int),
        (libc::SYS_ioprio_set, IOPRIO_WHO_PROCESS),
    ] {
        denials.when(call, &[IsNot(0, one_process)]);
        denials.when(call, &[IsNot(1, 0), IsNot(1, own_pid)]);
    }
}

/// Denies every kind of socket whose peers Landlock cannot limit to `rights`.
fn deny_sockets(denials: &mut Denials, rights: &Rights, kernel: Kernel) {
    let has_network = rights.reach != Reach::Ports || !rights.ports.is_empty();
    let mut other_family = Vec::new();
    if kernel.limits_unix_sockets() {
        other_family.push(IsNot(0, libc::AF_UNIX));
    }
    if has_network {
        for family in [libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK] {
            other_family.push(IsNot(0, family));
        }
    }
    if other_family.is_empty() {
        denials.always(libc::SYS_socket);
    } else {
        denials.when(libc::SYS_socket, &other_family);
    }
    if has_network {
        deny_other_protocols(denials, rights.reach);
    }

    denials.when(libc::SYS_socketpair, &[IsNot(0, libc::AF_UNIX)]);
    if !kernel.limits_unix_sockets() {
        // One end of a datagram pair can still send to any path. A raw Unix socket is a datagram socket.
        for kind in [libc::SOCK_DGRAM, libc::SOCK_RAW] {
            denials.when(libc::SYS_socketpair, &[HasBits(1, SOCKET_TYPE_MASK, kind)]);
        }
    }
}

/// Leaves a process that has a network only plain TCP, UDP where it has DNS, and the list of interfaces.
fn deny_other_protocols(denials: &mut Denials, reach: Reach) {
    let socket = libc::SYS_socket;
    let is_netlink = Is(0, libc::AF_NETLINK);
    denials.when(socket, &[is_netlink, IsNot(2, libc::NETLINK_ROUTE)]);
    for family in [libc::AF_INET, libc::AF_INET6] {
        let is_family = Is(0, family);
        // Landlock's port rules do not apply to Multipath TCP or SCTP.
        let not_tcp = IsNot(2, libc::IPPROTO_TCP);
        let not_udp = IsNot(2, libc::IPPROTO_UDP);
        denials.when(socket, &[is_family, IsNot(2, 0), not_tcp, not_udp]);
        // A stream is type 1 and a datagram is type 2. These three patterns cover types 3 to 15.
        for bits in [0b0011, 0b0100, 0b1000] {
            denials.when(socket, &[is_family, HasBits(1, bits, bits)]);
        }
        if reach == Reach::Ports {
            let is_datagram = HasBits(1, SOCKET_TYPE_MASK, libc::SOCK_DGRAM);
            denials.when(socket, &[is_family, is_datagram]);
        }
    }
    if reach != Reach::Any {
        // TCP Fast Open connects while it sends, which older versions of Landlock do not notice.
        let fast_open = |index| [HasBits(index, libc::MSG_FASTOPEN, libc::MSG_FASTOPEN)];
        denials.when(libc::SYS_sendto, &fast_open(3));
        denials.when(libc::SYS_sendmsg, &fast_open(2));
        denials.when(libc::SYS_sendmmsg, &fast_open(3));
    }
    if reach == Reach::Ports {
        // Listening without `bind` gets a port that Landlock never sees, and any host could connect to it.
        denials.always(libc::SYS_listen);
    }
}

/// Allows signals only to the server's first process and to its whole process group.
fn deny_signals_to_others(denials: &mut Denials, own_pid: c_int) {
    let to_others = [IsNot(0, own_pid), IsNot(0, -own_pid), IsNot(0, 0)];
    denials.when(libc::SYS_kill, &to_others);
    for call in [
        libc::SYS_tkill,
        libc::SYS_tgkill,
        libc::SYS_rt_sigqueueinfo,
        libc::SYS_rt_tgsigqueueinfo,
    ] {
        denials.when(call, &[IsNot(0, own_pid)]);
    }
    denials.always(libc::SYS_pidfd_send_signal);
    // These make the kernel send SIGIO to a process of the caller's choice.
    denials.when(libc::SYS_fcntl, &[Is(1, libc::F_SETOWN)]);
    denials.when(libc::SYS_fcntl, &[Is(1, F_SETOWN_EX)]);
    denials.when(libc::SYS_ioctl, &[Is(1, FIOSETOWN)]);
    denials.when(libc::SYS_ioctl, &[Is(1, SIOCSPGRP)]);
}

/// Denies truncating a file without opening it for writing, which is the only step that older Landlock checks.
fn deny_truncation(denials: &mut Denials) {
    denials.always(libc::SYS_truncate);
    // Access mode 3 opens a file for neither reading nor writing.
    for mode in [libc::O_RDONLY, 3] {
        let truncates = |index| [HasBits(index, 3 | libc::O_TRUNC, mode | libc::O_TRUNC)];
        denials.when(libc::SYS_openat, &truncates(2));
        #[cfg(target_arch = "x86_64")]
        denials.when(libc::SYS_open, &truncates(1));
    }
}

/// Returns instructions that answer `ENOSYS` to calls which the filter cannot judge, and go on otherwise.
///
/// The x32 ABI has other numbers for the same calls, and `openat2` keeps its flags in memory that a filter cannot
/// read. seccompiler can express neither a range of numbers nor a second error code.
fn unavailable_calls(kernel: Kernel) -> BpfProgram {
    // A jump goes to the next instruction if its test holds, and otherwise skips `jf` of them.
    let instruction = |code: u32, k: u32, jf: u8| sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let load_call_number = instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0);
    let enosys = SeccompAction::Errno(libc::ENOSYS as u32).into();
    let refuse = instruction(libc::BPF_RET | libc::BPF_K, enosys, 0);
    let if_x32 = instruction(libc::BPF_JMP | libc::BPF_JGE | libc::BPF_K, X32_BIT, 1);
    let mut program = vec![load_call_number, if_x32, refuse.clone()];
    if !kernel.limits_truncation() {
        let if_equal = libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K;
        program.push(instruction(if_equal, libc::SYS_openat2 as u32, 1));
        program.push(refuse);
    }
    program
}

impl Denials {
    fn always(&mut self, call: c_long) {
        self.0.insert(call, Vec::new());
    }

    /// Denies `call` when all of `tests` hold. Never use it for a call that is [`always`](Self::always) denied.
    fn when(&mut self, call: c_long, tests: &[Argument]) {
        self.0.entry(call).or_default().push(tests.to_vec());
    }

    fn compile(self) -> Result<BpfProgram, seccompiler::BackendError> {
        let mut rules = BTreeMap::new();
        for (call, cases) in self.0 {
            let mut chain = Vec::new();
            for tests in cases {
                let conditions = tests.into_iter().map(Argument::condition);
                chain.push(SeccompRule::new(conditions.collect::<Result<_, _>>()?)?);
            }
            rules.insert(call as _, chain);
        }
        let denied = SeccompAction::Errno(libc::EACCES as u32);
        let architecture = std::env::consts::ARCH.try_into()?;
        SeccompFilter::new(rules, SeccompAction::Allow, denied, architecture)?.try_into()
    }
}

impl Argument {
    fn condition(self) -> Result<SeccompCondition, seccompiler::BackendError> {
        let widen = |value: c_int| u64::from(value.cast_unsigned());
        let (index, operator, value) = match self {
            Is(index, value) => (index, SeccompCmpOp::Eq, value),
            IsNot(index, value) => (index, SeccompCmpOp::Ne, value),
            HasBits(index, mask, value) => (index, SeccompCmpOp::MaskedEq(widen(mask)), value),
        };
        SeccompCondition::new(index, SeccompCmpArgLen::Dword, operator, widen(value))
    }
}
