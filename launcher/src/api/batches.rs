//! The API's routes that are about many sandboxes at once: their summary, and the stream of their events.

use std::io;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::HeaderMap;
use outgate_control::{BadInput, Batch, EventFeed, Filter};
use serde_json::json;
use tokio::sync::mpsc::{self, Sender};

use super::Shared;
use super::reply::{ApiResult, Parameters, aside, json, typed};

/// The shortest pause between two looks for new events. With thousands of open sandboxes it is longer.
const MIN_PAUSE: Duration = Duration::from_millis(200);
/// A comment is sent after this much silence, so that a proxy keeps the connection and a client that has gone is noticed.
const KEEP_ALIVE: Duration = Duration::from_secs(10);
const BATCH_BYTES: usize = 64 << 10;

type Pairs = Vec<(String, String)>;

/// Takes each `label=KEY=VALUE` out of a query.
fn take_labels(query: &mut Pairs) -> Result<Pairs> {
    let label = |(_, text): (String, String)| {
        crate::options::label(&text).map_err(|advice| BadInput(advice.to_owned()).into())
    };
    query.extract_if(.., |(key, _)| key == "label").map(label).collect()
}

pub(super) async fn summary(State(reloader): Shared, Parameters(mut query): Parameters<Pairs>) -> ApiResult {
    aside(move || {
        let labels = take_labels(&mut query)?;
        let grouping = match &query[..] {
            [] => Some(outgate_control::Grouping::Host),
            [(key, value)] if key == "by" => serde_json::from_value(json!(value)).ok(),
            _ => None,
        };
        let Some(grouping) = grouping else {
            bail!(BadInput(
                "give label=KEY=VALUE, and by=host, reason, sandbox, package or tripwire".to_owned()
            ));
        };
        let batch = Batch::read(&reloader.state, &Filter { labels, ..Filter::default() })?;
        let mut response = json(&batch.summary(grouping)?)?;
        response.headers_mut().insert("outgate-unreadable", batch.unreadable().count().into());
        Ok(response)
    })
    .await
}

pub(super) async fn events(
    State(reloader): Shared,
    headers: HeaderMap,
    Parameters(mut query): Parameters<Pairs>,
) -> ApiResult {
    aside(move || {
        let labels = take_labels(&mut query)?;
        let mut follows = false;
        let mut after = None;
        for (key, value) in &query {
            match (key.as_str(), value.as_str()) {
                ("follow", "1" | "true") => follows = true,
                ("follow", "0" | "false") => follows = false,
                ("after", id) => after = Some(id.to_owned()),
                _ => bail!(BadInput("give label=KEY=VALUE, follow=1, and after=ID".to_owned())),
            }
        }
        // A client that reconnects by itself repeats its first URL, so the header is the later word.
        let last = headers.get("last-event-id").map(|id| String::from_utf8_lossy(id.as_bytes()).into_owned());
        let after = last.or(after).filter(|id| !id.is_empty()).map(|id| id.parse()).transpose()?;
        let feed = EventFeed::open(&reloader.state, labels, after)?;
        let (sender, mut pieces) = mpsc::channel(4);
        std::thread::Builder::new().spawn(move || {
            if let Err(error) = send_events(feed, follows, &sender) {
                // The response is then broken off, so that its client doesn't take it for whole.
                let said = format!("event: error\ndata: {}\n\n", json!({ "detail": error.to_string() }));
                _ = sender.blocking_send(Ok(said.into()));
                _ = sender.blocking_send(Err(io::Error::other(error)));
            }
        })?;
        Ok(typed(
            "text/event-stream",
            Body::from_stream(futures_util::stream::poll_fn(move |cx| pieces.poll_recv(cx))),
        ))
    })
    .await
}

fn send_events(mut feed: EventFeed, follows: bool, sender: &Sender<io::Result<Bytes>>) -> Result<()> {
    let send = |bytes: Vec<u8>| {
        sender.blocking_send(Ok(bytes.into())).map_err(|_| io::Error::from(io::ErrorKind::BrokenPipe))
    };
    let mut last_sent = Instant::now();
    while !sender.is_closed() {
        let started = Instant::now();
        let mut first_found = None;
        let mut unsent = Vec::new();
        feed.read_on(|id, line| {
            first_found.get_or_insert_with(Instant::now);
            unsent.extend([format!("id: {id}\ndata: ").as_bytes(), line, b"\n\n"].concat());
            if unsent.len() >= BATCH_BYTES { send(std::mem::take(&mut unsent)) } else { Ok(()) }
        })?;
        let search = first_found.unwrap_or_else(Instant::now) - started;
        if unsent.is_empty() && last_sent.elapsed() >= KEEP_ALIVE {
            unsent.extend(b":\n\n");
        }
        if !unsent.is_empty() {
            send(unsent)?;
            last_sent = Instant::now();
        }
        if !follows {
            break;
        }
        // The search takes a fifth of a core at most.
        std::thread::sleep((search * 4).clamp(MIN_PAUSE, KEEP_ALIVE));
    }
    Ok(())
}
