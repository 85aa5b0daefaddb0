//! An origin whose every byte the test controls.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use outgate_net::Offer;

use super::{World, eventually};

pub(crate) struct Script(TcpListener);

/// Makes `raw.test`, on ports 80 and 443, lead to a socket that the test answers itself.
pub(crate) fn scripted(world: &mut World) -> Script {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    world.routes +=
        &format!("'raw.test:80' = '{0}'\n'raw.test:443' = '{0}'\n", listener.local_addr().unwrap());
    Script(listener)
}

impl Script {
    pub(crate) const RULE: &str = "[[fetch.allow]]\nhost = 'raw.test'\n";
    /// The same, with its TLS relayed unread.
    pub(crate) const TUNNEL_RULE: &str = "[[fetch.allow]]\nhost = 'raw.test'\ninspect = false\n";

    pub(crate) fn accept(&self) -> Peer {
        let (stream, _) = eventually("a connection at the origin", || self.0.accept().ok());
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        Peer(stream, None)
    }

    /// Both ends of a tunnel that is open through the broker.
    pub(crate) fn tunnel(&self, up: &super::Up) -> (outgate_fixtures::Connection, Peer) {
        let mut tunnel = up.tunnel("raw.test:443");
        tunnel.send(Peer::hello()).unwrap();
        (tunnel, self.accept())
    }

    pub(crate) fn accept_tls(&self, world: &World) -> Peer {
        self.accept_with(world, Offer::Http1)
    }

    pub(crate) fn accept_http2(&self, world: &World) -> Peer {
        self.accept_with(world, Offer::Http2First)
    }

    fn accept_with(&self, world: &World, offer: Offer) -> Peer {
        self.accept_under(world.authority.server_config(&["raw.test"], offer).unwrap())
    }

    pub(crate) fn accept_under(&self, config: std::sync::Arc<rustls::ServerConfig>) -> Peer {
        Peer(self.accept().0, Some(rustls::ServerConnection::new(config).unwrap()))
    }

    pub(crate) fn address(&self) -> std::net::SocketAddr {
        self.0.local_addr().unwrap()
    }

    pub(crate) fn saw_nothing(&self) -> bool {
        self.0.accept().is_err()
    }
}

pub(crate) struct Peer(pub(crate) TcpStream, Option<rustls::ServerConnection>);

trait Stream: Read + Write {}
impl<T: Read + Write> Stream for T {}

impl Peer {
    fn stream(&mut self) -> Box<dyn Stream + '_> {
        match &mut self.1 {
            Some(tls) => Box::new(rustls::Stream::new(tls, &mut self.0)),
            None => Box::new(&self.0),
        }
    }

    pub(crate) fn head(&mut self) -> String {
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            head.extend(self.take(1));
        }
        String::from_utf8(head).unwrap()
    }

    pub(crate) fn take(&mut self, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        self.stream().read_exact(&mut bytes).unwrap();
        bytes
    }

    /// All that comes until the broker closes.
    pub(crate) fn rest(&mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        let ended = self.stream().read_to_end(&mut bytes);
        assert!(
            !ended.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock),
            "the broker never closed"
        );
        bytes
    }

    pub(crate) fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.stream().write_all(bytes.as_ref()).unwrap();
    }

    /// A real ClientHello for `raw.test`, of over 2 KB.
    pub(crate) fn hello() -> Vec<u8> {
        let padding = (0..4).map(|letter| vec![b'a' + letter; 250]).collect();
        let mut hello = Vec::new();
        outgate_fixtures::Connection::tls_client("raw.test", "", padding)
            .unwrap()
            .write_tls(&mut hello)
            .unwrap();
        hello
    }
}
