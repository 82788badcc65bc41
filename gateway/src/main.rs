//! The `seatgate` command: configuration, listeners, forwarding and tools. Every decision about a request
//! is the library's.
// To prove the bridge's tasks `Send`, the compiler walks through a connector to its HTTP clients.
#![recursion_limit = "256"]

/// `println!` that goes on when nobody reads, so that `| head` cannot stop a command halfway.
macro_rules! say {
    ($($text:tt)*) => {{
        use std::io::Write as _;
        _ = writeln!(std::io::stdout(), $($text)*);
    }};
}

mod assemble;
mod client;
mod commands;
mod config;
mod control;
mod error;
mod operator;
mod process;
mod sandbox;
mod secrets;
mod server;
mod telemetry;
mod trail;
mod upstream;

use std::io;
use std::process::ExitCode;

use clap::Parser;

// The tests have one that counts.
#[cfg(not(test))]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    if sandbox::launcher::is_requested() {
        return sandbox::launcher::run();
    }
    let command = commands::Command::parse();
    // Fails only if one is installed already. With two compiled in, rustls would not choose by itself.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    command.run().unwrap_or_else(|error| {
        // The work is done, whether or not `head` reads all about it.
        if error.chain().count() == 1
            && error
                .downcast_ref()
                .is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe)
        {
            return ExitCode::SUCCESS;
        }
        eprintln!("error: {}", error::describe(&*error));
        ExitCode::from(if error.is::<error::UsageError>() {
            2
        } else {
            1
        })
    })
}
