//! OAuth sign-in, against a local authorization server that enforces the documented rules.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, ChildStderr, Stdio};

use agentd_testkit::{
    AuthServer, Fault, Output, RefreshPhase, Reply, Terminal, TestEnvironment, send_get_request, wait_until,
};
use serde_json::{Value, json};

use crate::key_resolution::run_during_turn;
use crate::{AGENT, call_tool, get_entry_text};

const KEY: &str = "sk-test-0123456789abcdef";
const GRANT_COMMAND: &str = "agent login chatgpt --allow-unattended";
const PLAN_NOTICE: &str = "now use your ChatGPT plan";
/// Shorter than the refresh margin, so a token with this lifetime is valid but due for a refresh.
const SHORT_LIFETIME_SECONDS: i64 = 120;

struct Fixture {
    env: TestEnvironment,
    auth: AuthServer,
}

/// An `agent login` process that has printed its URL.
struct PendingLogin {
    child: Child,
    stderr: BufReader<ChildStderr>,
    heading: String,
    url: String,
}

impl Fixture {
    /// The model server accepts only the bearers that the authorization server considers valid.
    fn new(model: &str) -> Self {
        let mut fixture = Self { env: TestEnvironment::new(AGENT), auth: AuthServer::start() };
        fixture.configure(json!({ "model": model }));
        fixture.env.variables.insert("BROWSER".into(), "missing-browser:printf '%.4096s' %s >opened-url".into());
        let is_authorized = fixture.auth.create_bearer_validator();
        fixture.env.model.set_default_reply(move |request| {
            if is_authorized(&request.headers) {
                Reply::text("ok")
            } else {
                Reply::error(401, json!({ "message": "invalid bearer" }))
            }
        });
        fixture
    }

    /// Signs in with tokens that last `token_lifetime_seconds`, and creates session `s`. Later tokens last an hour.
    fn new_signed_in(token_lifetime_seconds: i64) -> Self {
        let fixture = Self::new("chatgpt/m");
        fixture.auth.set_token_lifetime(token_lifetime_seconds);
        fixture.sign_in(&["chatgpt"]);
        fixture.auth.set_token_lifetime(3600);
        fixture.env.run_ok(&["new", "--name", "s"]);
        fixture
    }

    fn configure(&self, mut settings: Value) {
        let provider =
            json!({ "api": "openai-chat", "baseUrl": self.env.model.url, "authUrl": self.auth.url, "maxRetries": 0 });
        settings["providers"] = json!({ "chatgpt": provider, "openrouter": provider });
        self.env.write_settings(json!({}), settings);
    }

    fn start_login(&self, arguments: &[&str], stdin: Stdio) -> PendingLogin {
        PendingLogin::start(&self.env, &[&["login"], arguments].concat(), stdin)
    }

    fn try_sign_in(&self, arguments: &[&str]) -> Output {
        let login = self.start_login(arguments, Stdio::null());
        send_get_request(&authorize(&login.url));
        login.wait_for_output()
    }

    #[track_caller]
    fn sign_in(&self, arguments: &[&str]) -> Output {
        let output = self.try_sign_in(arguments);
        assert_eq!(output.code, 0, "{output:?}");
        output
    }

    fn wait_for_opened_url(&self) -> String {
        let read_url = || fs::read_to_string(self.env.project.join("opened-url")).ok().filter(|url| !url.is_empty());
        wait_until("the browser to be opened", read_url)
    }

    fn read_account(&self) -> Value {
        let file = fs::read(self.env.home.join("credentials.json")).unwrap();
        serde_json::from_slice::<Value>(&file).unwrap()["chatgpt"].take()
    }

    fn list_files_with_secrets(&self) -> String {
        let patterns = self.auth.list_issued_secrets().join("\n");
        let output =
            self.env.build_program_command("grep").args(["-rlF", &patterns]).arg(&self.env.home).output().unwrap();
        String::from_utf8(output.stdout).unwrap().trim().into()
    }

    /// Sends a prompt to `s`, and returns once its refresh is paused in `phase`.
    fn start_paused_refresh(&self, phase: RefreshPhase) {
        self.auth.pause_refreshes(phase);
        self.env.run_ok(&["send", "s", "hello"]);
        self.auth.wait_for_paused_refreshes(1);
    }

    fn kill_daemon_during_refresh(&self, phase: RefreshPhase) {
        self.start_paused_refresh(phase);
        self.env.kill_daemon();
        self.auth.wait_for_paused_refreshes(0);
        self.auth.resume_refreshes();
    }
}

impl PendingLogin {
    fn start(env: &TestEnvironment, arguments: &[&str], stdin: Stdio) -> Self {
        let mut child = env.build_command(arguments).stdin(stdin).spawn().unwrap();
        let mut stderr = BufReader::new(child.stderr.take().unwrap());
        let mut heading = String::new();
        let url = stderr.by_ref().lines().map(Result::unwrap).find(|line| {
            heading += line;
            line.starts_with("http://")
        });
        let url = url.unwrap_or_else(|| panic!("no URL was printed: {heading}"));
        Self { child, stderr, heading, url }
    }

    fn paste_line(mut self, line: &str) -> Output {
        writeln!(self.child.stdin.take().unwrap(), "{line}").unwrap();
        self.wait_for_output()
    }

    fn wait_for_output(mut self) -> Output {
        wait_until("`agent login` to exit", || self.child.try_wait().unwrap());
        let stderr = std::io::read_to_string(self.stderr).unwrap();
        Output { stderr, ..self.child.wait_with_output().unwrap().into() }
    }
}

/// Approves the request, and returns the redirect's URL or the code that the page shows.
#[track_caller]
fn authorize(url: &str) -> String {
    let (status, body) = send_get_request(url);
    assert!(status < 400, "{body}");
    body
}

#[track_caller]
pub fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "expected {expected:?} in {text:?}");
}

fn paste_line(terminal: &mut Terminal, line: &str) {
    terminal.send_keys(&format!("\x1b[200~{line}\x1b[201~\r"));
}

#[test]
fn a_chatgpt_sign_in_alone_selects_a_model_and_authorizes_its_requests() {
    let fixture = Fixture::new("unused");
    let Fixture { env, auth } = &fixture;
    let settings = json!({ "providers": { "chatgpt": { "baseUrl": env.model.url, "authUrl": auth.url } } });
    fs::write(env.home.join("settings.json"), settings.to_string()).unwrap();
    let login = fixture.start_login(&["chatgpt"], Stdio::null());
    assert_contains(&login.heading, "Continue with ChatGPT");
    assert_eq!(fixture.wait_for_opened_url(), login.url);
    assert_eq!(send_get_request(&authorize(&login.url)).0, 200);
    assert_contains(&login.wait_for_output().stdout, "Signed in to ChatGPT as ada@example.com.");

    env.model.enqueue_replies([Reply::from_events([
        json!({ "type": "response.output_text.delta", "delta": "Hello." }),
        json!({ "type": "response.completed", "response": {} }),
    ])]);
    assert_eq!(env.run_ok(&["-p", "hi"]), "Hello.\n");
    assert_eq!(env.model.wait_for_request(0).path, "/v1/responses");
    assert!(auth.create_bearer_validator()(&env.model.wait_for_request(0).headers));
    assert_eq!(auth.get_refresh_count(), 0);
}

#[test]
fn logout_revokes_the_tokens_and_the_next_sign_in_reuses_the_registration() {
    let fixture = Fixture::new("chatgpt/m");
    assert_contains(&fixture.sign_in(&["chatgpt"]).stdout, PLAN_NOTICE);
    assert_eq!(fixture.env.run_json(&["logout"])["providers"], json!(["chatgpt"]));
    assert_eq!(fixture.auth.list_valid_refresh_tokens().len(), 0);
    assert_eq!(fixture.list_files_with_secrets(), "");
    assert_contains(&fixture.env.run_expecting_failure(&["-p", "hi"]), "run `agent login chatgpt`");

    assert!(!fixture.sign_in(&["chatgpt"]).stdout.contains(PLAN_NOTICE));
    assert_eq!(fixture.auth.list_registered_hosts().len(), 1);
}

#[test]
fn logout_removes_the_tokens_and_reports_a_failed_revocation() {
    let fixture = Fixture::new_signed_in(3600);
    fixture.auth.set_fault(Some(Fault::Unavailable));
    assert_contains(&fixture.env.send_and_wait("s", "/logout chatgpt"), "was not confirmed");
    assert_eq!(fixture.list_files_with_secrets(), "");
}

#[test]
fn another_account_needs_a_new_registration_and_its_own_consent() {
    let fixture = Fixture::new("chatgpt/m");
    fixture.sign_in(&["chatgpt", "--allow-unattended"]);
    fixture.auth.set_fault(Some(Fault::IdTokenClaim("sub", json!("user-2"))));
    assert_contains(&fixture.try_sign_in(&["chatgpt"]).stderr, "--new-account");
    let old_token = fixture.read_account()["tokens"]["refreshToken"].as_str().unwrap().to_owned();

    assert_contains(&fixture.sign_in(&["chatgpt", "--new-account"]).stdout, PLAN_NOTICE);
    let account = fixture.read_account();
    assert_eq!(json!(fixture.auth.list_registered_hosts()), json!([account["hostId"], account["hostId"]]));
    assert_eq!(account["unattendedConsent"], Value::Null);
    assert!(!fixture.auth.list_valid_refresh_tokens().contains(&old_token));
}

#[test]
fn a_sign_in_that_fails_a_check_stores_no_token() {
    let fixture = Fixture::new("chatgpt/m");
    for (fault, expected_error) in [
        (Fault::AccessDenied, "access_denied"),
        (Fault::IneligibleAccount, "not eligible"),
        (Fault::Unavailable, "HTTP 503"),
        (Fault::PlanScopeMissing, "chatgpt.tokens.use.direct"),
        (Fault::IdTokenSignature, "signature"),
        (Fault::IdTokenAlgorithm("none"), "`alg`"),
        (Fault::IdTokenClaim("iss", json!("another-issuer")), "`iss`"),
        (Fault::IdTokenClaim("aud", json!("another-client")), "`aud`"),
        (Fault::IdTokenClaim("azp", json!("another-client")), "`azp`"),
        (Fault::IdTokenClaim("exp", json!(1000)), "`exp`"),
        (Fault::IdTokenClaim("nonce", json!("another-nonce")), "`nonce`"),
    ] {
        fixture.auth.set_fault(Some(fault));
        let output = fixture.try_sign_in(&["chatgpt"]);
        assert_eq!(output.code, 1);
        assert_contains(&output.stderr, expected_error);
        assert_eq!(fixture.read_account()["tokens"], Value::Null);
    }
    assert_eq!(fixture.auth.list_registered_hosts().len(), 1);
}

#[test]
fn a_stray_request_to_the_callback_does_not_end_the_attempt() {
    let fixture = Fixture::new("chatgpt/m");
    for (provider, original, replacement) in [("chatgpt", "state=", "state=x"), ("openrouter", "back/", "back/x")] {
        let login = fixture.start_login(&[provider], Stdio::null());
        let redirect = authorize(&login.url);
        assert_eq!(send_get_request(&redirect.replace(original, replacement)).0, 400);
        assert_eq!(send_get_request(&redirect.replace("/auth/callback", "/favicon.ico")).0, 404);
        assert_eq!(send_get_request(&redirect).0, 200);
        assert_eq!(login.wait_for_output().code, 0);
        assert_eq!(fixture.env.run_ok(&["-p", "hi", "--model", &format!("{provider}/m")]), "ok\n");
    }
}

#[test]
fn without_a_browser_the_final_url_or_the_code_is_pasted() {
    let fixture = Fixture::new("chatgpt/m");
    for (provider, expected_prefix) in [("chatgpt", "http://127.0.0.1:"), ("openrouter", "code-")] {
        let login = fixture.start_login(&[provider, "--no-browser", "--json"], Stdio::piped());
        let input = authorize(&login.url);
        assert!(input.starts_with(expected_prefix), "{input}");
        let output = login.paste_line(&input);
        assert_eq!(serde_json::from_str::<Value>(&output.stdout).unwrap()["provider"], provider);
        assert_eq!(fixture.env.run_ok(&["-p", "hi", "--model", &format!("{provider}/m")]), "ok\n");
    }
    assert!(!fixture.env.project.join("opened-url").exists());
}

#[test]
fn with_a_host_the_callback_is_local_and_the_tokens_are_remote() {
    let remote = Fixture::new("chatgpt/m");
    let mut local = TestEnvironment::new(AGENT);
    let variables: String = remote.env.variables.iter().map(|(name, value)| format!(" {name}=\"{value}\"")).collect();
    local.write_file("bin/ssh", format!("#!/bin/sh\nfor line; do :; done\nexec env -i{variables} sh -c \"$line\"\n"));
    fs::set_permissions(local.project.join("bin/ssh"), Permissions::from_mode(0o755)).unwrap();
    local.variables.insert("PATH".into(), format!("{}/bin:{}", local.project.display(), local.variables["PATH"]));
    // Executing the script fails with ETXTBSY while a fork by another test holds its write descriptor.
    wait_until("the script to be executable", || {
        (local.run_command(&["--host", "remote", "list"]).code == 0).then_some(())
    });

    let login = PendingLogin::start(&local, &["--host", "remote", "login", "chatgpt"], Stdio::null());
    send_get_request(&authorize(&login.url));
    assert_eq!(login.wait_for_output().code, 0);
    assert!(!local.home.join("credentials.json").exists());
    assert_eq!(remote.env.run_ok(&["-p", "hi"]), "ok\n");
}

#[test]
fn openrouter_accepts_a_piped_key() {
    let fixture = Fixture::new("openrouter/m");
    let env = &fixture.env;
    let output = env.run_with_stdin(&["login", "openrouter"], b"piped-key");
    assert_eq!(output.stdout, "Stored the key for openrouter.\n");
    assert_eq!(output.stderr, "");
}

#[test]
fn openrouter_accepts_a_typed_key_without_echoing_it() {
    let fixture = Fixture::new("openrouter/m");
    let env = &fixture.env;
    let mut terminal = env.spawn_terminal(&["login", "openrouter"]);
    terminal.wait_for_text("An API key works too");
    terminal.send_line(KEY);
    terminal.wait_for_text("Stored the key for openrouter.");
    assert!(!terminal.read_text().contains(KEY));
    assert_contains(&fs::read_to_string(env.home.join("credentials.json")).unwrap(), KEY);
}

#[test]
fn chatgpt_rejects_an_api_key() {
    let fixture = Fixture::new("openrouter/m");
    let env = &fixture.env;
    for arguments in [&["login", "chatgpt"][..], &["login", "chatgpt", "--key"]] {
        assert_contains(&env.run_with_stdin(arguments, KEY.as_bytes()).stderr, "agent login openai");
    }
}

#[test]
fn an_auth_url_must_be_encrypted_or_on_loopback_and_a_projects_needs_trust() {
    let fixture = Fixture::new("chatgpt/m");
    let settings = json!({ "providers": { "chatgpt": { "authUrl": "http://auth.invalid" } } });
    fixture.env.write_file(".agent/settings.json", settings.to_string());
    fixture.sign_in(&["chatgpt"]);
    fixture.env.run_ok(&["trust"]);
    assert_contains(&fixture.env.run_expecting_failure(&["login", "chatgpt"]), "invalid `authUrl`");

    // The refresh token goes to the server that issued it.
    fixture.auth.invalidate_access_tokens();
    assert_eq!(fixture.env.run_ok(&["-p", "hi"]), "ok\n");
}

#[test]
fn tokens_are_private_and_masked_before_and_after_a_rotation() {
    let fixture = Fixture::new_signed_in(SHORT_LIFETIME_SECONDS);
    let env = &fixture.env;
    env.send_and_wait("s", "hello");
    let file = env.home.join("credentials.json");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    env.write_file("tokens", fixture.auth.list_issued_secrets().join(" "));
    assert_eq!(get_entry_text(&call_tool(env, "bash", json!({ "command": "cat tokens" }))), "[key] [key] [key] [key]");
    if agentd_testkit::check_prerequisite("kernel sandbox", agentd_testkit::can_confine()) {
        assert_eq!(call_tool(env, "read", json!({ "path": file }))["isError"], true);
    }
    assert_eq!(fixture.list_files_with_secrets(), file.to_str().unwrap());
}

#[test]
fn concurrent_sessions_refresh_once() {
    let fixture = Fixture::new_signed_in(SHORT_LIFETIME_SECONDS);
    let Fixture { env, auth } = &fixture;
    fixture.start_paused_refresh(RefreshPhase::AfterRotation);
    let other_sessions = ["a", "b", "c"];
    for name in other_sessions {
        env.run_ok(&["new", "--name", name]);
        env.run_ok(&["send", name, "hello"]);
        // The system prompt is recorded just before the first request resolves its key.
        wait_until("the request to begin", || env.read_entries(name, "system").pop());
    }
    auth.resume_refreshes();
    for name in other_sessions.into_iter().chain(["s"]) {
        env.run_ok(&["wait", name]);
    }
    assert_eq!(auth.get_refresh_count(), 1);
    let expected_header = format!("Bearer {}", fixture.read_account()["tokens"]["accessToken"].as_str().unwrap());
    let headers = env.model.requests().into_iter().map(|request| request.headers["authorization"].clone());
    assert_eq!(Vec::from_iter(headers), [expected_header.as_str(); 4]);
}

#[test]
fn an_interrupt_does_not_cancel_a_refresh() {
    let fixture = Fixture::new_signed_in(SHORT_LIFETIME_SECONDS);
    fixture.start_paused_refresh(RefreshPhase::AfterRotation);
    fixture.env.run_ok(&["interrupt", "s"]);
    wait_until("the turn to end", || fixture.env.read_entries("s", "turnEnd").pop());
    fixture.auth.resume_refreshes();
    assert_eq!(fixture.env.send_and_wait("s", "again"), "ok\n");
    assert_eq!(fixture.auth.get_refresh_count(), 1);
}

#[test]
fn a_shutdown_waits_for_a_refresh() {
    let fixture = Fixture::new_signed_in(SHORT_LIFETIME_SECONDS);
    let Fixture { env, auth } = &fixture;
    let transcript = env.get_transcript_path("s");
    fixture.start_paused_refresh(RefreshPhase::AfterRotation);
    let mut shutdown = env.build_command(&["shutdown"]).spawn().unwrap();
    wait_until("the turn to end", || fs::read_to_string(&transcript).unwrap().contains("turnEnd").then_some(()));
    auth.resume_refreshes();
    assert!(shutdown.wait().unwrap().success());
    assert_eq!(fixture.read_account()["tokens"]["refreshToken"], auth.list_valid_refresh_tokens()[0]);
}

#[test]
fn a_kill_before_the_rotation_keeps_the_sign_in() {
    let fixture = Fixture::new_signed_in(SHORT_LIFETIME_SECONDS);
    fixture.kill_daemon_during_refresh(RefreshPhase::BeforeRotation);
    assert_eq!(fixture.env.run_ok(&["-p", "again"]), "ok\n");
    assert_eq!(fixture.auth.get_refresh_count(), 1);
}

#[test]
fn a_kill_that_loses_the_rotated_token_asks_for_a_new_sign_in() {
    let fixture = Fixture::new_signed_in(SHORT_LIFETIME_SECONDS);
    fixture.kill_daemon_during_refresh(RefreshPhase::AfterRotation);
    let error = fixture.env.run_expecting_failure(&["-p", "again"]);
    assert_contains(&error, "refresh_token_reused");
    assert_contains(&error, "sign in again with `agent login chatgpt`");
    assert_eq!(fixture.list_files_with_secrets(), "");

    fixture.sign_in(&["chatgpt"]);
    assert_eq!(fixture.env.send_and_wait("s", "again"), "ok\n");
    assert_eq!(fixture.auth.list_registered_hosts().len(), 1);
}

#[test]
fn a_kill_at_the_first_use_of_a_rotated_token_keeps_the_sign_in() {
    let fixture = Fixture::new_signed_in(SHORT_LIFETIME_SECONDS);
    fixture.env.model.enqueue_replies([Reply::hanging()]);
    fixture.env.run_ok(&["send", "s", "hello"]);
    fixture.env.model.wait_for_request(0);
    fixture.env.kill_daemon();
    fixture.auth.invalidate_access_tokens();
    assert_eq!(fixture.env.run_ok(&["-p", "again"]), "ok\n");
    assert_eq!(fixture.auth.get_refresh_count(), 2);
}

#[test]
fn a_rotated_token_that_cannot_be_stored_is_not_used_until_it_is() {
    let fixture = Fixture::new_signed_in(0);
    let Fixture { env, auth } = &fixture;
    let file = env.home.join("credentials.json");
    let content = fs::read(&file).unwrap();
    fixture.start_paused_refresh(RefreshPhase::AfterRotation);
    fs::write(&file, "{").unwrap();
    auth.resume_refreshes();
    wait_until("the turn to end", || env.read_entries("s", "turnEnd").pop());
    assert_eq!(env.model.requests().len(), 0);

    fs::write(&file, content).unwrap();
    assert_eq!(env.send_and_wait("s", "again"), "ok\n");
    assert_eq!(auth.get_refresh_count(), 1);
}

#[test]
fn an_outage_keeps_the_tokens() {
    let fixture = Fixture::new_signed_in(SHORT_LIFETIME_SECONDS);
    let Fixture { env, auth } = &fixture;
    auth.set_fault(Some(Fault::Unavailable));
    assert_eq!(env.send_and_wait("s", "the access token is still valid"), "ok\n");
    auth.invalidate_access_tokens();
    assert_contains(&env.run_expecting_failure(&["send", "s", "now it is not", "--wait"]), "cannot refresh");
    auth.set_fault(None);
    assert_eq!(env.send_and_wait("s", "again"), "ok\n");
}

#[test]
fn a_revoked_sign_in_blocks_the_session_until_the_next_sign_in() {
    let fixture = Fixture::new_signed_in(3600);
    let Fixture { env, auth } = &fixture;
    auth.revoke_all_tokens();
    assert_contains(&env.run_expecting_failure(&["send", "s", "hello", "--wait"]), "sign in again");
    assert_contains(&env.run_expecting_failure(&["send", "s", "queued", "--wait"]), "agent login chatgpt");
    assert_eq!(auth.get_refresh_count(), 1);
    fixture.sign_in(&["chatgpt"]);
    assert_contains(&env.model.wait_for_request(1).last_message(), "queued");
}

#[test]
fn a_job_uses_the_plan_only_while_the_user_consents() {
    let fixture = Fixture::new_signed_in(3600);
    let env = &fixture.env;
    assert_contains(&env.run_command(&["doctor"]).stdout, GRANT_COMMAND);
    assert_contains(&env.run_command(&["schedule", "--every", "9h", "--fresh", "hi"]).stderr, GRANT_COMMAND);
    assert_contains(&env.send_and_wait("s", "/heartbeat every 9h hi"), GRANT_COMMAND);
    let job = env.create_job(&["--every", "9h", "--to", "s", "hi"]);
    assert_contains(&env.run_command(&["doctor"]).stdout, &format!("job {job}: "));
    env.model.take_requests();
    assert_contains(&env.run_job(&job).to_string(), GRANT_COMMAND);
    assert_eq!(env.model.requests().len(), 0);

    env.run_ok(&["login", "chatgpt", "--allow-unattended"]);
    env.terminate_daemon();
    env.run_job(&job);
    assert_eq!(env.model.requests().len(), 1);
    assert!(!env.run_command(&["doctor"]).stdout.contains(GRANT_COMMAND));

    env.run_ok(&["login", "chatgpt", "--deny-unattended"]);
    assert_contains(&env.run_job(&job).to_string(), GRANT_COMMAND);
}

#[test]
fn background_refinement_needs_consent_and_a_session_cannot_give_it() {
    let fixture = Fixture::new_signed_in(3600);
    let env = &fixture.env;
    let result = call_tool(env, "bash", json!({ "command": GRANT_COMMAND }));
    assert_contains(get_entry_text(&result), "only a person");

    fixture.configure(json!({ "model": "chatgpt/m", "autoRefine": { "turnInterval": 1 } }));
    env.send_and_wait("s", "hello");
    wait_until("the refusal", || {
        env.read_entries("s", "notice").into_iter().find(|notice| get_entry_text(notice).contains(GRANT_COMMAND))
    });
    assert_eq!(env.model.requests().len(), 3);
}

#[test]
fn the_terminal_asks_for_consent_once() {
    let fixture = Fixture::new("chatgpt/m");
    let mut terminal = fixture.env.spawn_terminal(&["login", "chatgpt"]);
    terminal.wait_for_text("paste its address");
    terminal.send_line("not a URL");
    terminal.wait_for_text("expected the browser's final address");
    send_get_request(&authorize(&fixture.wait_for_opened_url()));
    terminal.wait_for_text("[y/N]");
    terminal.send_line("yes");
    terminal.wait_for_text("[y/N] yes");
    assert_eq!(terminal.wait_for_exit_code(), 0);

    fs::remove_file(fixture.env.project.join("opened-url")).unwrap();
    let mut terminal = fixture.env.spawn_terminal(&["login", "chatgpt"]);
    send_get_request(&authorize(&fixture.wait_for_opened_url()));
    assert_eq!(terminal.wait_for_exit_code(), 0);
    assert_eq!(fixture.read_account()["unattendedConsent"]["isAllowed"], true);
}

#[test]
fn login_in_the_client_signs_in_unblocks_the_session_and_asks_for_consent() {
    let fixture = Fixture::new("chatgpt/m");
    let mut terminal = fixture.env.spawn_terminal(&[]);
    terminal.wait_for_text("chatgpt/m");
    terminal.send_line("hello");
    terminal.wait_for_text("not signed in to chatgpt");
    terminal.send_line("/login");
    terminal.wait_for_text("Continue with ChatGPT");
    send_get_request(&authorize(&fixture.wait_for_opened_url()));
    terminal.wait_for_text(PLAN_NOTICE);
    terminal.wait_for_text("[y/N]");
    terminal.send_line("");
    terminal.wait_for_text("Unattended work will not use");
    assert_eq!(fixture.env.model.wait_for_request(0).last_message(), "user: hello");
}

#[test]
fn login_in_the_client_can_be_cancelled_and_accepts_a_pasted_url_without_echoing_it() {
    let fixture = Fixture::new("openrouter/m");
    let mut terminal = fixture.env.spawn_terminal(&[]);
    terminal.wait_for_text("openrouter/m");
    terminal.send_line("/login openrouter");
    let cancelled_redirect = authorize(&fixture.wait_for_opened_url());
    terminal.send_keys("\x03");
    terminal.wait_for_text("the sign-in was cancelled");

    fs::remove_file(fixture.env.project.join("opened-url")).unwrap();
    terminal.send_line("/login openrouter");
    let redirect = authorize(&fixture.wait_for_opened_url());
    paste_line(&mut terminal, &cancelled_redirect);
    terminal.wait_for_text("not the redirect of this sign-in attempt");
    paste_line(&mut terminal, &redirect);
    terminal.wait_for_text("Stored the key for openrouter.");
    assert!(!terminal.read_text().contains("?code="));
    assert_eq!(fixture.env.run_ok(&["-p", "hi"]), "ok\n");
}

#[test]
fn a_logout_applies_in_mid_turn() {
    let fixture = Fixture::new_signed_in(3600);
    run_during_turn(&fixture.env, || _ = fixture.env.run_ok(&["logout", "chatgpt"]));
    assert_eq!(fixture.env.model.requests().len(), 1);
    assert_contains(&fixture.env.read_entries("s", "turnEnd")[0].to_string(), "agent login chatgpt");
}
