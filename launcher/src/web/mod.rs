//! `outgate console`: a web page on loopback for every sandbox of a state folder. The page itself is in `launcher/assets/`.
//!
//! It calls the same functions as the commands do, and needs no instance of its own.

mod approvals;
mod artifacts;
mod guard;
mod sandboxes;
mod timeline;

use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;

use anyhow::Result;
use axum::Router;
use axum::http::StatusCode;
use axum::middleware;
use axum::response::Response;
use axum::routing::{get, post};
use outgate_control::{Actor, BadInput, State};
use outgate_policy::CONSOLE_PORTS;
use outgate_trace::{escape, random_hex};
use serde_json::Value;

use crate::api::reply::{self, Problem, typed};
use crate::settings::{Settings, operator};

const SCRIPT: &str = "text/javascript; charset=utf-8";
const STYLE: &str =
    concat!(include_str!("../../../pages/assets/colours.css"), include_str!("../../assets/console.css"));
/// Each file of the page, with its path and its type.
const FILES: [(&str, &str, &str); 8] = [
    ("/", "text/html; charset=utf-8", include_str!("../../assets/index.html")),
    ("/console.css", "text/css; charset=utf-8", STYLE),
    ("/main.js", SCRIPT, include_str!("../../assets/main.js")),
    ("/ui.js", SCRIPT, include_str!("../../assets/ui.js")),
    ("/sandboxes.js", SCRIPT, include_str!("../../assets/sandboxes.js")),
    ("/sandbox.js", SCRIPT, include_str!("../../assets/sandbox.js")),
    ("/approvals.js", SCRIPT, include_str!("../../assets/approvals.js")),
    ("/artifacts.js", SCRIPT, include_str!("../../assets/artifacts.js")),
];

/// What every route shares.
struct Console {
    settings: Settings,
    state: State,
    token: String,
}

type Shared = axum::extract::State<Arc<Console>>;

impl Console {
    fn actor(&self, note: Option<String>) -> Actor {
        Actor {
            operator: format!("{}, at the console", operator()),
            note: note.filter(|note| !note.is_empty()),
        }
    }
}

/// Serves it on a thread of its own, until the process ends. Returns its address, which has the token.
pub fn start(settings: &Settings) -> Result<String> {
    let listener =
        CONSOLE_PORTS.into_iter().find_map(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).ok());
    let listener = listener.ok_or_else(|| {
        BadInput(format!(
            "the console's ports, {} to {}, are all in use; end another console",
            CONSOLE_PORTS.start(),
            CONSOLE_PORTS.end()
        ))
    })?;
    let console = Arc::new(Console {
        settings: settings.clone(),
        state: settings.create_state()?,
        token: random_hex(24)?,
    });
    // A browser sends no fragment to a server, so the token is in no log.
    let address = format!("http://{}/#token={}", listener.local_addr()?, console.token);

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let inside = runtime.enter();
    crate::api::serve_plain_port(listener, routes(console))?;
    drop(inside);
    std::thread::Builder::new().spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(address)
}

fn routes(console: Arc<Console>) -> Router {
    let mut routes = Router::new()
        .route("/api/sandboxes", get(sandboxes::list))
        .route("/api/sandboxes/{id}", get(sandboxes::show))
        .route("/api/sandboxes/{id}/events", get(timeline::events))
        .route("/api/sandboxes/{id}/stop", post(sandboxes::stop))
        .route("/api/sandboxes/{id}/resume", post(sandboxes::resume))
        .route("/api/sandboxes/{id}/artifact", get(artifacts::show))
        .route("/api/sandboxes/{id}/release", post(artifacts::release))
        .route("/api/sandboxes/{id}/reject", post(artifacts::reject))
        .route("/api/refusals", get(sandboxes::refusals))
        .route("/api/artifacts", get(artifacts::list))
        .route("/api/approvals", get(approvals::list))
        .route("/api/approvals/{id}/answer", post(approvals::answer))
        .route("/api/approvals/{id}/revoke", post(approvals::revoke))
        .route_layer(middleware::from_fn_with_state(console.clone(), guard::check_token));
    for (path, content_type, text) in FILES {
        routes = routes.route(path, get(async move || typed(content_type, text)));
    }
    routes
        .fallback(async || Problem::new(StatusCode::NOT_FOUND, "there is no such page"))
        .layer(middleware::from_fn(guard::check_origin))
        .with_state(console)
}

/// JSON in whose texts no character can hide or reorder its neighbours on the page.
fn shown(mut value: Value) -> Result<Response> {
    fn escape_all(value: &mut Value) {
        match value {
            Value::String(text) => *text = escape(text).into_owned(),
            Value::Array(items) => items.iter_mut().for_each(escape_all),
            Value::Object(members) => {
                members.values_mut().for_each(escape_all);
                *members = std::mem::take(members)
                    .into_iter()
                    .map(|(key, value)| (escape(&key).into_owned(), value))
                    .collect();
            }
            Value::Null | Value::Bool(_) | Value::Number(_) => {}
        }
    }
    escape_all(&mut value);
    reply::json(&value)
}
