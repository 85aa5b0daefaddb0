//! Finds the process that has a socket open. A confined broker can't read `/proc`, so it asks the launcher.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::sync::Mutex;
use std::time::Duration;

use outgate_fence::Socket;
use outgate_trace::LogError;
use serde::{Deserialize, Serialize};

/// After this, the event goes without.
const TIMEOUT: Duration = Duration::from_secs(1);
const MAX_MESSAGE: usize = 32 << 10;

/// The process that has a socket open.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Process {
    /// As the sandbox numbers it.
    pub pid: u32,
    pub executable: String,
}

/// The client's own socket, and where that is connected to.
type Query = (Socket, SocketAddr);

/// A broker's means of asking which process owns a client's socket.
pub struct PeerProcessLookup(Mutex<UnixDatagram>);

impl PeerProcessLookup {
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        let socket = UnixDatagram::from(socket);
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.set_write_timeout(Some(TIMEOUT)).map(|()| Self(Mutex::new(socket)))
    }

    /// It blocks until the launcher answers.
    pub fn ask(&self, client: Socket, server: SocketAddr) -> Option<Process> {
        let query = (client, server);
        let socket = self.0.lock().ok()?;
        let mut message = vec![0; MAX_MESSAGE];
        socket.send(&serde_json::to_vec(&query).ok()?).or_log("could not ask which process has a socket")?;
        // An answer that came too late for an earlier question may be in the way.
        loop {
            let length =
                socket.recv(&mut message).or_log("the launcher did not say which process has a socket")?;
            let (about, process): (Query, _) = serde_json::from_slice(message.get(..length)?).ok()?;
            if about == query {
                return process;
            }
        }
    }
}

/// Returns the end that a broker is to be given.
pub fn start_process_lookup(
    find: impl Fn(Socket, SocketAddr) -> Option<Process> + Send + 'static,
) -> io::Result<OwnedFd> {
    let (ours, theirs) = UnixDatagram::pair()?;
    std::thread::Builder::new().spawn(move || {
        let mut message = vec![0; MAX_MESSAGE];
        while let Ok(length) = ours.recv(&mut message) {
            let Ok(query) = serde_json::from_slice::<Query>(&message[..length]) else { continue };
            let Ok(answer) = serde_json::to_vec(&(query, find(query.0, query.1))) else { continue };
            ours.send(&answer).or_log("could not answer a process look-up");
        }
    })?;
    Ok(theirs.into())
}
