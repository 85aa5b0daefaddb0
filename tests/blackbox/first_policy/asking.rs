//! `fetch.unknown = "ask"`, and its prompts in a real terminal, which is tmux.

use super::*;

const ASK: &str = "[fetch]\nunknown = 'ask'\ndeny = ['no.test']\n";
const CHOICES: &str = "[1] once";

/// A tmux server with one window, in the project, as the user.
pub(super) struct Terminal<'a>(&'a User<'a>);

impl<'a> Terminal<'a> {
    /// The window stays when `command` has ended, and then shows `ended` and its exit code.
    pub(super) fn start(user: &'a User<'a>, command: &str) -> Self {
        let terminal = Self(user);
        let script = format!(
            "outgate() {{ bin/outgate --state state \"$@\"; }}; {command}; echo ended $?; exec sleep 600"
        );
        terminal.tmux(&["new-session", "-d", "-x", "100", "-y", "30", "dash", "-mc", &script]);
        terminal
    }

    fn tmux(&self, words: &[&str]) -> String {
        let mut tmux = self.0.command("tmux");
        tmux.arg("-S").arg(self.0.elsewhere.path().join("tmux")).args(["-u", "-f", "/dev/null"]).args(words);
        Ran::from(tmux.env("SHELL", "/bin/sh").output().unwrap()).exits(0).out
    }

    /// With its colours, the cursor's place, and the modes that a question could disturb.
    fn screen(&self) -> String {
        let modes = "#{cursor_x} #{cursor_y} #{cursor_flag} #{alternate_on} #{scroll_region_upper} #{scroll_region_lower} #{wrap_flag}";
        self.tmux(&["capture-pane", "-pe"]) + &self.tmux(&["display-message", "-p", modes])
    }

    #[track_caller]
    pub(super) fn await_text(&self, text: &str) -> String {
        for _ in 0..1200 {
            let screen = self.screen();
            if screen.contains(text) {
                return screen;
            }
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
        panic!("never saw {text:?} in:\n{}", self.screen());
    }

    pub(super) fn press(&self, key: &str) {
        self.tmux(&["send-keys", key]);
    }

    #[track_caller]
    fn answer(&self, target: &str, key: &str) {
        self.await_text(target);
        self.await_text(CHOICES);
        self.press(key);
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        _ = self
            .0
            .command("tmux")
            .arg("-S")
            .arg(self.0.elsewhere.path().join("tmux"))
            .arg("kill-server")
            .output();
    }
}

#[test]
fn only_a_public_host_that_nothing_names_waits_and_nothing_of_it_leaves_meanwhile() {
    let world = World::new();
    let rules = "[[fetch.allow]]\nhost = 'a.ok.test'\nmethods = ['GET']\n[approvals]\nwait = '1ms'\n[dns]\nmode = 'resolve'";
    let up = world.up(&format!("{ASK}{rules}\n{REGISTRIES}"));
    assert_eq!(up.look_up("data-in-a-name.test"), 0);
    let reason = |method: &str, url: &str| up.fetch(method, url, b"").reason().to_owned();
    for (method, url, expected) in [
        ("GET", "https://ok.test/guide", "approval-timeout"),
        ("POST", "https://a.ok.test/", "method-not-allowed"),
        ("GET", "https://no.test/", "host-denied"),
        ("GET", "https://python.test/", "registry-host"),
        ("GET", "http://127.0.0.1/", "address-not-allowed"),
    ] {
        assert_eq!(reason(method, url), expected, "{url}");
    }
    assert_eq!((world.origin.connections(), world.nameserver.asked().len()), (0, 0));
    let asked: Vec<Value> = eventually("the question", || {
        Some(world.outgate("approvals list --json").rows()).filter(|rows| !rows.is_empty())
    });
    assert_eq!(
        json!([asked.len(), asked[0]["target"], asked[0]["facts"]["path"]]),
        json!([1, "ok.test:443", "/guide"])
    );
    world.outgate(&format!("approvals approve {}", question_id(&world))).exits(0);
    assert_eq!(up.get("https://ok.test/").text(), "hello");
    world.outgate("approvals watch").exits(2).says("terminal");

    world.set_policy(ASK);
    world.outgate("policy lint").exits(0).says("unknown-hosts").says("256 MiB  fetch.max_bytes_out");
}

#[test]
#[ignore = "needs user namespaces, curl and tmux"]
fn one_key_answers_once_for_the_sandbox_always_or_no() {
    let world = World::new();
    world.set_policy("# Ours.");
    let user = User::ordinary(&world);
    let script = "for host in ok ok a.ok a.ok b.ok b.ok; do curl -so /dev/null -w \"$host %{http_code}, \" https://$host.test/; read line; done; exit 7";
    world.write("agent.sh", script);
    let terminal = Terminal::start(&user, "outgate run --ask --id box -- sh agent.sh");
    for (target, key, result) in [
        ("reach ok.test:443", "1", "ok 200,"),
        ("reach ok.test:443", "n", "ok 403,"),
        ("reach a.ok.test:443", "2", "a.ok 200,"),
        ("", "", "a.ok 200, \na.ok 200,"),
        ("reach b.ok.test:443", "3", "b.ok 200,"),
        ("", "", "b.ok 200, \nb.ok 200,"),
    ] {
        if !key.is_empty() {
            terminal.answer(target, key);
        }
        terminal.await_text(&result.replace(" \n", "\n"));
        terminal.press("Enter");
    }
    terminal.await_text("ended 7");
    let policy = world.read("outgate.toml");
    assert!(
        policy.contains("# Ours.")
            && policy.ends_with("[[fetch.allow]]\nhost = \"b.ok.test\"\n")
            && !policy.contains("unknown"),
        "{policy}"
    );
    let again = user.script("--fail-on-refusal", "curl -sf https://b.ok.test/").output().unwrap();
    Ran::from(again).exits(0);
    let receipt = world.outgate("sandbox receipt box").rows().remove(0);
    assert_eq!(receipt["receipt"]["grants"].as_array().unwrap().len(), 4);
    assert_eq!(receipt["receipt"]["files"]["modified"], serde_json::json!([]));
}

#[test]
#[ignore = "needs user namespaces, python3, curl and tmux"]
fn the_sandbox_can_neither_draw_nor_answer_a_question_and_gets_its_screen_back() {
    let world = World::new();
    world.set_policy(ASK);
    world.write("agent.py", include_str!("programs/full_screen.py"));
    let user = User::ordinary(&world);
    let terminal = Terminal::start(&user, "echo earlier; outgate run --id box -- python3 agent.py 2> errors");
    let before = terminal.await_text("the last row");
    let mark = world.read("state/prompt-mark");
    terminal.press("g");
    terminal.await_text(CHOICES);
    world.write("meddle", "");
    eventually("the meddling", || world.path("meddled").exists().then_some(()));
    // A paste is for the command, whatever is in it.
    terminal.press("1 then 2");
    terminal.await_text("One moment");
    terminal.await_text(CHOICES);
    // So is what is typed key by key, after a pause.
    terminal.tmux(&Vec::from_iter(
        "send-keys 3 ; run-shell -d 0.15 ; send-keys P ; run-shell -d 0.15 ; send-keys 1".split(' '),
    ));
    terminal.await_text("One moment");
    let prompt = terminal.await_text(CHOICES);
    assert!(
        prompt.contains(&mark)
            && prompt.contains("ok.test:443")
            && !prompt.contains("forged")
            && !prompt.contains("last row"),
        "{prompt}"
    );
    assert_eq!((question(&world)["status"].as_str(), world.origin.connections()), (Some("pending"), 0));

    terminal.press("n");
    terminal.await_text("the last row");
    eventually("the same screen", || (terminal.screen() == before).then_some(()));
    terminal.press("q");
    let after = terminal.await_text("ended 0");
    assert!(after.contains("earlier"), "{after}");
    assert!(!world.read("errors").contains(&mark));
    let typed = world.read("typed");
    assert!(
        typed.contains("1 then 2")
            && typed.contains("3P1")
            && !typed.replace("then", "").contains('n')
            && !typed.contains(&mark),
        "{typed:?}"
    );
}

#[test]
#[ignore = "needs user namespaces, curl and tmux"]
fn where_output_goes_through_a_pipe_watch_answers_from_another_terminal() {
    let world = World::new();
    world.set_policy("");
    let user = User::ordinary(&world);
    let mut run = Process::start(user.script(
        "--ask",
        "curl -s 'https://ok.test/?q=%1b[2J' -g; echo; curl -sf https://a.ok.test/ || echo refused",
    ));
    let terminal = Terminal::start(&user, "outgate approvals watch");
    terminal.answer("reach ok.test:443", "3");
    assert_eq!(run.line(), "hello");
    terminal.await_text("added ok.test");
    eventually("the second question", || (terminal.screen().matches(CHOICES).count() == 2).then_some(()));
    terminal.press("n");
    assert_eq!(run.line(), "refused");
    terminal.await_text("refused a.ok.test:443");
    terminal.press("q");
    terminal.await_text("ended 0");
    assert!(world.read("up.log").contains("outgate approvals watch"));
}

#[test]
#[ignore = "needs user namespaces and tmux"]
fn behind_the_relay_the_size_and_ctrl_c_reach_the_command_and_the_terminal_is_put_back() {
    let world = World::new();
    world.set_policy("");
    let user = User::ordinary(&world);
    let command = "trap : INT; before=$(stty -g); outgate run --ask -- sh -c 'stty size; trap \"stty size\" WINCH; while :; do sleep 0.1; done'";
    let terminal = Terminal::start(&user, &format!("{command}; echo code $?; [ $before = $(stty -g) ]"));
    terminal.await_text("30 100");
    terminal.tmux(&["resize-window", "-x", "90", "-y", "25"]);
    terminal.await_text("25 90");
    terminal.press("C-c");
    assert!(terminal.await_text("ended 0").contains("code 130"));
}

#[test]
#[ignore = "needs root"]
fn a_run_starts_where_its_process_group_is_outside_its_namespace() {
    let world = World::new();
    world.set_policy("");
    let mut run = std::process::Command::new("unshare");
    run.args(["--pid", "--fork", "--mount-proc", OUTGATE, "--state", "state", "run", "--ask", "--", "true"]);
    Ran::from(run.current_dir(world.path("")).output().unwrap()).exits(0);
}
