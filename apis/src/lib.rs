//! Reads the requests and responses of the APIs that a fetch rule can judge: a model's, MCP and GraphQL.
//!
//! Nothing here does any input or output. The fetch broker gives it bytes, and acts on what it says.

pub mod graphql;
mod json;
pub mod logins;
pub mod mcp;
pub mod model;
mod split;
mod sse;

pub use json::{Cancelled, splits_as_parsed, unreadable};
pub use sse::{Edit, EventEditor};
