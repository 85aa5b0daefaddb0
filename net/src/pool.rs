//! A pool of idle upstream connections.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::HttpConnection;

/// A firewall may forget an older connection without telling either end.
const MAX_IDLE: Duration = Duration::from_secs(30);
/// A connection is ready just after its last response, unless that request's body is still going out.
const READY_TIMEOUT: Duration = Duration::from_millis(100);

/// Idle connections, each under a key that says where it leads. When it is full, the oldest is closed.
pub struct ConnectionPool<K> {
    capacity: usize,
    idle: Mutex<Vec<IdleConnection<K>>>,
}

struct IdleConnection<K> {
    key: K,
    connection: HttpConnection,
    since: Instant,
}

/// A connection in use. It is closed when it is dropped, unless it has been given back.
pub struct PooledConnection<K> {
    pub connection: HttpConnection,
    key: K,
    pool: Arc<ConnectionPool<K>>,
}

impl<K: Clone + PartialEq> ConnectionPool<K> {
    pub fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self { capacity, idle: Mutex::default() })
    }

    /// Takes the newest connection for `key` that is still open.
    ///
    /// An HTTP/1.1 origin may close an idle connection just as it is used, so one is given only to a
    /// request that `may_retry`. HTTP/2 says beforehand that it is closing.
    pub async fn take(self: &Arc<Self>, key: &K, may_retry: bool) -> Option<PooledConnection<K>> {
        loop {
            let mut connection = self.take_unchecked(key, may_retry)?;
            match tokio::time::timeout(READY_TIMEOUT, connection.ready()).await {
                Ok(true) => {
                    return Some(PooledConnection { connection, key: key.clone(), pool: self.clone() });
                }
                Ok(false) if !connection.is_shared() => {}
                // A shared one is still in the pool, and would be taken again.
                Ok(false) | Err(_) => return None,
            }
        }
    }

    fn take_unchecked(&self, key: &K, may_retry: bool) -> Option<HttpConnection> {
        let mut idle = self.idle.lock();
        idle.retain(|kept| kept.since.elapsed() < MAX_IDLE);
        let position =
            idle.iter().rposition(|kept| kept.key == *key && (may_retry || kept.connection.is_shared()))?;
        idle[position].since = Instant::now();
        Some(idle[position].connection.share().unwrap_or_else(|| idle.remove(position).connection))
    }

    /// Takes charge of a new connection. Other requests can share an HTTP/2 connection at once.
    pub fn adopt(self: &Arc<Self>, key: &K, connection: HttpConnection) -> PooledConnection<K> {
        if let Some(share) = connection.share() {
            self.keep(key.clone(), share);
        }
        PooledConnection { connection, key: key.clone(), pool: self.clone() }
    }

    /// Closes every idle connection.
    pub fn clear(&self) {
        self.idle.lock().clear();
    }

    fn keep(&self, key: K, connection: HttpConnection) {
        let mut idle = self.idle.lock();
        idle.retain(|kept| !(kept.key == key && kept.connection.is_shared()));
        if idle.len() == self.capacity {
            idle.remove(0);
        }
        idle.push(IdleConnection { key, connection, since: Instant::now() });
    }
}

impl<K: Clone + PartialEq> PooledConnection<K> {
    /// Returns it to its pool, once its response has ended.
    pub fn give_back(self) {
        if !self.connection.is_shared() {
            self.pool.keep(self.key, self.connection);
        }
    }
}
