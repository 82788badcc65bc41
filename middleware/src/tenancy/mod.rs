//! What keeps the tenants of a backend apart where the backend does not.
