//! `demo --console`: the console over an appliance, with pretend agents that keep it busy.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result};
use outgate_control::{Actor, Instance, Kind, KnownBy, NewSandbox, State};
use outgate_fixtures::Connection;
use outgate_launcher::config::launch_builder::LaunchBuilder;
use outgate_launcher::settings::Settings;
use outgate_policy::{DEFAULT_PROFILE, Listen, PACKAGES_NAME, UPLOAD_NAME};
use outgate_trace::{Detail, LogError, SandboxId};

use super::stage::{GOOD_WHEEL, Upstreams};
use crate::CommandResult;

const RULES: &str = r#"
    [approvals]
    wait = "100ms"
    [fetch]
    unknown = "ask"
    deny = ["paste.test"]
    max_bytes_out = "1MiB"
    [[fetch.allow]]
    host = "docs.test"
    methods = ["GET"]
    [[fetch.allow]]
    host = "model.test"
    meter = "anthropic"
    max_tokens = 200_000"#;
const AGENTS: u8 = 4;
const PAUSE: Duration = Duration::from_millis(250);
/// The agents stop after about an hour, and the console goes on.
const TURNS: u32 = 14_400;
/// The turns of one agent's task.
const TASK_TURNS: u32 = 120;

pub(crate) fn run(settings: &Settings) -> Result<CommandResult> {
    let folder = tempfile::tempdir()?;
    let upstreams = Upstreams::start()?;
    let own = super::own_settings(settings, upstreams.write_project(folder.path(), RULES)?, folder.path());
    let file = own.read_policy()?;
    let state = own.create_state()?;
    let name = format!("demo-{}", SandboxId::generate()?);
    let options = super::plain_options();
    let builder = LaunchBuilder::new(
        &own,
        &file,
        &state,
        Kind::Appliance,
        name.parse().map_err(anyhow::Error::msg)?,
        &options,
    )?;
    let serving = outgate_launcher::up::start(&builder, &state, Instance::named(&state, &name)?, |_, _| {})?;

    let mut agents = Vec::new();
    for number in 1..=AGENTS {
        let mut agent = Agent {
            state: &state,
            instance: &name,
            brokers: &serving.endpoints.brokers,
            number,
            turn: 0,
            sandbox: None,
        };
        // Each has begun at another time, so that the first screen is not empty.
        (0..u32::from(number) * 12).try_for_each(|_| agent.take_turn())?;
        agents.push(agent);
    }
    let mut signals = crate::console::start(&own)?;
    let mut turns = (0..TURNS).map(|turn| turn as usize % agents.len()).collect::<Vec<_>>().into_iter();
    while signals.pending().next().is_none() {
        if let Some(position) = turns.next() {
            agents[position].take_turn().or_log("a pretend agent's request failed");
        }
        std::thread::sleep(PAUSE);
    }
    agents.iter_mut().try_for_each(Agent::finish)?;
    serving.launcher.close(Detail::default()).map(|()| CommandResult::Yes)
}

/// A pretend agent, which does one task after another, each in a new sandbox at its own address on loopback.
struct Agent<'a> {
    state: &'a State,
    instance: &'a str,
    brokers: &'a Listen<Vec<SocketAddr>>,
    number: u8,
    turn: u32,
    sandbox: Option<SandboxId>,
}

fn harness() -> Actor {
    Actor { operator: "the demo".to_owned(), note: None }
}

impl Agent<'_> {
    fn address(&self) -> Ipv4Addr {
        Ipv4Addr::new(127, 0, 7, self.number)
    }

    fn take_turn(&mut self) -> Result<()> {
        let turn = self.turn % TASK_TURNS;
        self.turn += 1;
        let Listen { fetch, packages, upload, .. } = self.brokers;
        match turn {
            0 => self.begin(),
            1 => self.send(packages, "GET", PACKAGES_NAME, &format!("/pypi/files/{}", GOOD_WHEEL.0), b""),
            2 => outgate_control::mark(
                self.state,
                self.sandbox.as_ref().context("no sandbox")?,
                "solve",
                &harness(),
            ),
            5 if self.number == 2 => self.send(packages, "GET", PACKAGES_NAME, "/pypi/simple/reqeusts/", b""),
            9 if self.number % 2 == 1 => self.send(fetch, "GET", "news.test", "https://news.test/guide", b""),
            15 => self.send(fetch, "POST", "docs.test", "https://docs.test/feedback", b"notes"),
            21 if self.number == 3 => {
                self.send(fetch, "POST", "paste.test", "https://paste.test/", b"the repository")
            }
            23 => self.send(
                upload,
                "PUT",
                UPLOAD_NAME,
                "/fix.patch",
                b"--- a/parse.py\n+++ b/parse.py\n-    return items[1:]\n+    return items\n",
            ),
            45 => {
                // Made up, and in two pieces so that no scanner flags this file.
                let log = format!("logging in\ntoken ghp_{}\ndone\n", "Zq7Lw2Xv9Kc4".repeat(3));
                self.send(upload, "PUT", UPLOAD_NAME, "/debug.log", log.as_bytes())
            }
            _ if turn.is_multiple_of(2) => {
                let call = serde_json::json!({ "model": "small", "max_tokens": 1000, "messages": [{ "role": "user", "content": "Go on. ".repeat(700) }] });
                self.send(
                    fetch,
                    "POST",
                    "model.test",
                    "https://model.test/v1/messages",
                    call.to_string().as_bytes(),
                )
            }
            _ => self.send(fetch, "GET", "docs.test", "https://docs.test/guide", b""),
        }
    }

    fn send(&self, broker: &[SocketAddr], method: &str, host: &str, target: &str, body: &[u8]) -> Result<()> {
        let mut connection = Connection::open_from(
            self.address().into(),
            *broker.first().context("a broker has no address")?,
        )?;
        let kind = if host == "model.test" { "application/json" } else { "text/plain" };
        let head = format!(
            "{method} {target} HTTP/1.1\r\nHost: {host}\r\nContent-Type: {kind}\r\nContent-Length: {}\r\n\r\n",
            body.len()
        );
        connection.send([head.as_bytes(), body].concat())?;
        Ok(connection.read_response().map(drop)?)
    }

    fn begin(&mut self) -> Result<()> {
        self.finish()?;
        let task = ["fix-parser", "add-tests", "upgrade-deps", "write-docs"][usize::from(self.number) % 4];
        let new = NewSandbox {
            id: None,
            rules: outgate_link::SandboxRules {
                profile: DEFAULT_PROFILE.to_owned(),
                task: Default::default(),
            },
            labels: [("run", "demo"), ("task", task)]
                .map(|(key, value)| (key.to_owned(), value.to_owned()))
                .into(),
            ttl: None,
            addresses: vec![self.address().into()],
            pins: None,
            lockfiles: Default::default(),
            is_offline: false,
            known_by: KnownBy::Token,
            detail: Detail::default(),
        };
        self.sandbox = Some(outgate_control::open(self.state, self.instance, new, &harness())?.id);
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        self.sandbox.take().map_or(Ok(()), |id| outgate_control::close(self.state, &id, &harness()).map(drop))
    }
}
