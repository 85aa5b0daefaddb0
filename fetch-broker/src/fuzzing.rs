//! What `fuzz/` calls. Each panics if its parser does, or if the result depends on how the bytes arrive.

use std::pin::pin;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, Waker};

use outgate_net::Secrets;
use outgate_policy::{DEFAULT_PROFILE, Destination, Host, Policy};
use tokio::io::AsyncReadExt;

use crate::frames::Frames;
use crate::git::Commands;
use crate::messages::OutgoingMessages;
use crate::secret_check::SecretCheck;
use crate::{hello, socks};

/// Reading from a slice never waits.
fn at_once<T, E>(work: impl Future<Output = Result<T, E>>) -> Option<T> {
    match pin!(work).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(done) => done.ok(),
        Poll::Pending => None,
    }
}

pub fn client_hello(bytes: &[u8]) {
    let name = |(first, rest): (&[u8], &[u8])| {
        let mut raw = Vec::with_capacity(2048);
        let name = at_once(hello::read(&mut first.chain(rest), &mut raw));
        assert!(bytes.starts_with(&raw), "the origin would get other bytes than were judged");
        name
    };
    if let (Some(whole), Some(in_two)) = (name((bytes, &[])), name(bytes.split_at(bytes.len() / 3))) {
        assert_eq!(whole, in_two);
    }
}

pub fn socks_request(mut bytes: &[u8]) {
    if let Some(destination) = at_once(socks::read_request(&mut bytes)) {
        assert_eq!(Destination::parse(&destination.to_string(), None).ok(), Some(destination));
    }
}

pub fn git_commands(bytes: &[u8]) {
    let read = |step: usize| {
        let mut commands = Commands::default();
        let ends = (step..bytes.len()).step_by(step).chain([bytes.len()]);
        let last = ends.map(|end| commands.parse(&bytes[..end]).ok()).find(|read| *read != Some(false));
        (last.flatten(), commands.length, commands.report("refused", "code"))
    };
    assert_eq!(read(7), read(usize::MAX));
}

/// The same bytes as a sandbox's WebSocket frames, and as an origin's under the scrubber.
pub fn websocket_frames(bytes: &[u8]) {
    const SECRET: &str = "kq7/Zw9+real-secret=1";
    static POLICY: LazyLock<Option<Arc<Policy>>> = LazyLock::new(|| {
        let tables =
            "credentials.key.from_env = 'KEY'\nfetch.allow = [{ host = 'a.test', credential = 'key' }]";
        Policy::parse(&format!("version = 1\n{tables}")).ok().map(Arc::new)
    });
    static SECRETS: LazyLock<Option<Secrets>> = LazyLock::new(|| {
        let mut secrets = Secrets::default();
        secrets.add(POLICY.as_ref()?.credentials.first()?, SECRET).ok().map(|()| secrets)
    });
    let unmasked = |size: usize| {
        let policy = POLICY.as_ref()?;
        let rule = policy.profiles.get(DEFAULT_PROFILE)?.rules.first()?;
        let mut messages =
            OutgoingMessages::new(SecretCheck::new(policy, Some(rule), &Host::parse("a.test")?)?);
        let pieces: Result<Vec<_>, _> = bytes.chunks(size).map(|piece| messages.unmask(piece)).collect();
        Some(pieces.ok().map(|pieces| pieces.concat()))
    };
    let passed_on = |size: usize| {
        let mut frames = Frames::new(SECRETS.as_ref()?.scrubber()?);
        Some(bytes.chunks(size).map(|piece| frames.push(piece).len()).sum::<usize>())
    };
    match (unmasked(3), unmasked(usize::MAX)) {
        (Some(Some(in_pieces)), Some(Some(whole))) => assert_eq!(in_pieces, whole),
        (in_pieces, _) => assert!(in_pieces.is_some(), "the policy has no secret check"),
    }
    for size in [3, usize::MAX] {
        assert!(passed_on(size).is_some_and(|length| length <= bytes.len()));
    }
}
