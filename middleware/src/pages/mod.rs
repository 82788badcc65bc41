//! The pages that a browser gets in place of JSON, and the way in which a route is shown to people.
//!
//! Every page is rendered on the server, escapes every value, and can neither load nor run
//! anything.
//!
//! ```
//! use seatgate::pages::{ClientEntry, LandingPages, Listing};
//!
//! let entry = r#"{"mcpServers": {"notes": {"url": "https://mcp.example.com/notes"}}}"#;
//! let listing = Listing::default()
//!     .title("Notes")
//!     .description("Your private notes")
//!     .entry(ClientEntry::new("Cursor", "~/.cursor/mcp.json", entry));
//!
//! let pages = LandingPages::new("https://mcp.example.com")?.with_sign_in();
//! assert_eq!(pages.root().status(), 200);
//! # Ok::<(), seatgate::ConfigError>(())
//! ```

mod accept;
pub(crate) mod frame;
mod landing;
mod listing;
pub(crate) mod text;
pub(crate) mod time;
pub(crate) mod tools;

pub use self::accept::prefers_html;
pub use self::landing::{Access, LandingPages};
pub use self::listing::{ClientEntry, Listing};
pub use self::text::visible;
