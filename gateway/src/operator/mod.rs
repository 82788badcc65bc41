//! What the operator's commands share.

pub mod catalog;
pub mod changes;
pub mod connections;
pub mod health;
pub mod in_force;
pub mod journal;
pub mod people;
pub mod table;
