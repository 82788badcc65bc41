//! Tests that a proxy or client around the layers must make as they do.

pub use crate::base::body::is_event_stream;
pub use crate::base::resource::is_loopback;
