//! One client's connection to a broker.

pub(crate) mod client;
pub(crate) mod context;
pub(crate) mod handle;
pub(crate) mod local_users;
