//! The upstream connections of one client's connection. They are never shared with another client.

use std::sync::Arc;

use outgate_policy::{Destination, Rule, Scheme};

pub(crate) const POOL_CAPACITY: usize = 8;

pub(crate) type Pool = outgate_net::ConnectionPool<PoolKey>;
pub(crate) type PooledConnection = outgate_net::PooledConnection<PoolKey>;

/// Where a connection leads, and the rule under which its address was vetted.
#[derive(Clone)]
pub(crate) struct PoolKey {
    pub(crate) scheme: Scheme,
    pub(crate) destination: Destination,
    pub(crate) rule: Arc<Rule>,
}

impl PartialEq for PoolKey {
    fn eq(&self, other: &Self) -> bool {
        self.scheme == other.scheme
            && self.destination == other.destination
            && Arc::ptr_eq(&self.rule, &other.rule)
    }
}
