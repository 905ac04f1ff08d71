//! Company networks: headers, gateways, Azure, SOCKS proxies and private CAs.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Child;
use std::sync::mpsc;

use agentd_testkit::{ModelServer, Reply, TestEnvironment};
use serde_json::json;

use crate::{AGENT, call_tool, get_entry_text};

const KEY: &str = "sk-test-0123456789abcdef";

/// Requests for a hosted provider go to the returned proxy, which refuses them, so a defect cannot reach a vendor.
fn create_sandbox(variables: &[(&str, &str)]) -> (TestEnvironment, ModelServer) {
    let mut env = TestEnvironment::with_model(AGENT);
    let proxy = ModelServer::start();
    env.variables.insert("https_proxy".into(), proxy.url.trim_end_matches("/v1").into());
    set_variables(&mut env, variables);
    env.model.set_default_reply(|_| Reply::text("ok"));
    (env, proxy)
}

fn set_variables(env: &mut TestEnvironment, variables: &[(&str, &str)]) {
    env.variables.extend(variables.iter().map(|(name, value)| ((*name).into(), (*value).into())));
}

fn get_address(server: &ModelServer) -> String {
    server.url.trim_start_matches("http://").trim_end_matches("/v1").into()
}

#[test]
fn headers_expand_variables_and_keep_secrets_from_tools_and_disk() {
    let (mut env, _proxy) = create_sandbox(&[("GATEWAY_PASS", KEY), ("TEAM", "blue")]);
    let headers = json!({ "x-auth": "Bearer ${GATEWAY_PASS}", "x-team": "${TEAM}/${TEAM}" });
    env.update_provider("mock", json!({ "headers": headers }));
    env.run_ok(&["new", "--name", "s"]);
    assert!(!get_entry_text(&call_tool(&env, "bash", json!({ "command": "env" }))).contains("GATEWAY_PASS"));
    assert_eq!(env.model.take_requests()[0].headers["x-auth"], format!("Bearer {KEY}"));

    env.terminate_daemon();
    let files_with_key = env.build_program_command("grep").args(["-rlF", KEY]).arg(&env.home).output().unwrap().stdout;
    assert_eq!(String::from_utf8_lossy(&files_with_key), "");
    env.variables.remove("TEAM");
    env.send_and_wait("s", "hi");
    assert_eq!(env.model.wait_for_request(0).headers["x-team"], "blue/blue");
}

#[test]
fn a_missing_header_variable_is_named() {
    let (env, _proxy) = create_sandbox(&[]);
    env.update_provider("mock", json!({ "headers": { "x-team": "${TEAM}" } }));
    let error = env.run_expecting_failure(&["-p", "hi"]);
    assert!(error.contains("`x-team` of the provider `mock` needs the variable TEAM"), "{error}");
}

#[test]
fn a_query_in_the_base_url_follows_the_path() {
    let (env, _proxy) = create_sandbox(&[]);
    env.update_provider("mock", json!({ "baseUrl": format!("{}?api-version=1", env.model.url) }));
    env.run_ok(&["-p", "hi"]);
    assert_eq!(env.model.wait_for_request(0).path, "/v1/chat/completions?api-version=1");
}

/// Creates session `s` with an OpenAI model, whose protocol is the one that the mock's replies use.
fn create_openai_session(env: &TestEnvironment) {
    env.update_provider("openai", json!({ "api": "openai-chat", "maxRetries": 0 }));
    env.run_ok(&["new", "--name", "s", "--model", "openai"]);
}

#[test]
fn a_base_url_variable_survives_a_restart() {
    let (mut env, _proxy) = create_sandbox(&[]);
    env.variables.insert("OPENAI_BASE_URL".into(), env.model.url.clone());
    env.run_with_stdin(&["login", "openai"], KEY.as_bytes());
    create_openai_session(&env);
    env.terminate_daemon();
    env.variables.remove("OPENAI_BASE_URL");
    env.send_and_wait("s", "hi");
    assert_eq!(env.model.wait_for_request(0).headers["authorization"], format!("Bearer {KEY}"));
}

#[test]
fn a_key_that_is_supplied_later_comes_with_its_base_url() {
    let (mut env, _proxy) = create_sandbox(&[]);
    create_openai_session(&env);
    let url = env.model.url.clone();
    set_variables(&mut env, &[("OPENAI_API_KEY", KEY), ("OPENAI_BASE_URL", &url)]);
    assert_eq!(env.send_and_wait("s", "hi"), "ok\n");
}

#[test]
fn the_base_url_in_settings_overrides_the_variable() {
    let other_server = ModelServer::start();
    let (env, _proxy) = create_sandbox(&[("OPENAI_BASE_URL", &other_server.url)]);
    env.update_provider("openai", json!({ "baseUrl": env.model.url }));
    create_openai_session(&env);
    assert_eq!(env.send_and_wait("s", "hi"), "ok\n");
}

#[test]
fn a_sessions_process_cannot_redirect_a_stored_key() {
    let (mut env, _proxy) = create_sandbox(&[]);
    let other_server = ModelServer::start();
    env.write_settings(json!({}), json!({ "model": "openai" }));
    env.isolate_local_providers();
    env.variables.insert("OPENAI_BASE_URL".into(), env.model.url.clone());
    env.run_with_stdin(&["login", "openai"], KEY.as_bytes());
    create_openai_session(&env);
    let command = format!("export OPENAI_BASE_URL={}; agent models; agent -p hi", other_server.url);
    env.model.enqueue_replies([Reply::tool_call("bash", json!({ "command": command }))]);
    env.send_and_wait("s", "go");
    assert_eq!(env.model.wait_for_request(1).last_message(), "user: hi");
    assert_eq!(other_server.requests().len(), 0);
}

#[test]
fn azure_needs_only_its_two_variables() {
    let (mut env, _proxy) = create_sandbox(&[("AZURE_OPENAI_API_KEY", KEY)]);
    let arguments = ["-p", "hi", "--model", "azure/my-deployment"];
    assert!(env.run_expecting_failure(&arguments).contains("AZURE_OPENAI_ENDPOINT must be"));
    env.variables.insert("AZURE_OPENAI_ENDPOINT".into(), format!("http://{}/", get_address(&env.model)));
    env.model.enqueue_replies([Reply::error(404, json!({ "message": "no such deployment" }))]);
    env.run_expecting_failure(&arguments);
    let request = env.model.wait_for_request(0);
    assert_eq!(request.path, "/openai/v1/responses");
    assert_eq!(request.headers["api-key"], KEY);
    assert_eq!(request.to_json()["model"], "my-deployment");
}

/// Starts a SOCKS5 proxy that connects one client to `upstream`. Returns its URL, and the host that was requested.
fn start_socks_proxy(upstream: String) -> (String, mpsc::Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("socks5h://{}", listener.local_addr().unwrap());
    let (host_sender, host_receiver) = mpsc::channel();
    std::thread::spawn(move || {
        let (client, _) = listener.accept().unwrap();
        let read_bytes = |count: u8| {
            let mut bytes = vec![0; count.into()];
            (&client).read_exact(&mut bytes).unwrap();
            bytes
        };
        let method_count = read_bytes(2)[1];
        read_bytes(method_count);
        (&client).write_all(&[5, 0]).unwrap();
        let host_length = read_bytes(5)[4];
        host_sender.send(String::from_utf8(read_bytes(host_length)).unwrap()).unwrap();
        let _port = read_bytes(2);
        (&client).write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).unwrap();
        let server = TcpStream::connect(upstream).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| std::io::copy(&mut &client, &mut &server));
            scope.spawn(|| std::io::copy(&mut &server, &mut &client));
        });
    });
    (url, host_receiver)
}

#[test]
fn a_socks_proxy_carries_the_request() {
    let (mut env, _proxy) = create_sandbox(&[]);
    let (proxy_url, requested_host) = start_socks_proxy(get_address(&env.model));
    env.variables.insert("ALL_PROXY".into(), proxy_url);
    env.update_provider("mock", json!({ "baseUrl": "http://model.invalid/v1" }));
    assert_eq!(env.run_ok(&["-p", "hi"]), "ok\n");
    assert_eq!(requested_host.recv().unwrap(), "model.invalid");
}

const CREATE_CERTIFICATES: &str = "set -e
    openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=ca -keyout ca.key -out ca.pem
    openssl req -newkey rsa:2048 -nodes -subj /CN=server -keyout server.key -out server.csr
    printf 'subjectAltName=IP:127.0.0.1\\nextendedKeyUsage=serverAuth\\n' > extensions
    openssl x509 -req -in server.csr -CA ca.pem -CAkey ca.key -set_serial 1 -extfile extensions -out server.pem";

const TLS_SERVER: &str = r#"
import http.server, ssl
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        body = b'data: {"choices":[{"delta":{"content":"ok"},"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n'
        self.send_response(200)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("server.pem", "server.key")
server.socket = context.wrap_socket(server.socket, server_side=True)
print(server.server_port, flush=True)
server.serve_forever()
"#;

struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn a_session_trusts_its_own_ca_without_a_daemon_restart() {
    let (mut env, _proxy) = create_sandbox(&[]);
    let output = env.build_program_command("sh").args(["-c", CREATE_CERTIFICATES]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let mut server = KillOnDrop(env.build_program_command("python3").args(["-c", TLS_SERVER]).spawn().unwrap());
    let port = BufReader::new(server.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    env.update_provider("mock", json!({ "baseUrl": format!("https://127.0.0.1:{port}/v1") }));
    let error = env.run_expecting_failure(&["-p", "hi"]);
    assert!(error.contains("SSL_CERT_FILE"), "{error}");
    env.variables.insert("SSL_CERT_FILE".into(), env.project.join("ca.pem").to_str().unwrap().into());
    assert_eq!(env.run_ok(&["-p", "hi"]), "ok\n");
}
