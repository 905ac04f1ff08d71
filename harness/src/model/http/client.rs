//! HTTP clients, with a session's proxy and trusted certificates.

use std::collections::HashMap;
use std::error::Error;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use parking_lot::Mutex;
use reqwest::{Certificate, Client, NoProxy, Proxy};

use crate::Workspace;
use crate::model::ModelError;

pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

/// How requests leave this machine.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct NetworkSettings {
    /// The URL of an HTTP or SOCKS proxy. Loopback addresses bypass it.
    pub proxy: Option<String>,
    /// More hosts that bypass the proxy, in the syntax of `NO_PROXY`.
    pub no_proxy: String,
    /// PEM files, and directories of them, whose certificates are trusted in addition to the system's.
    pub certificate_paths: Vec<PathBuf>,
}

impl NetworkSettings {
    /// Reads the proxy variables that apply to `url`, `SSL_CERT_FILE` and `SSL_CERT_DIR`.
    pub fn from_workspace(workspace: &Workspace, url: &str) -> Self {
        let get_variable =
            |name: &str| workspace.get_variable(name).or_else(|| workspace.get_variable(&name.to_uppercase()));
        let scheme_variable = if url.starts_with("http://") { "http_proxy" } else { "https_proxy" };
        let directories = workspace.get_variable("SSL_CERT_DIR").into_iter().flat_map(|list| list.split(':'));
        let paths =
            workspace.get_variable("SSL_CERT_FILE").into_iter().chain(directories).filter(|path| !path.is_empty());
        Self {
            proxy: get_variable(scheme_variable).or_else(|| get_variable("all_proxy")).map(Into::into),
            no_proxy: get_variable("no_proxy").unwrap_or_default().into(),
            certificate_paths: paths.map(|path| workspace.resolve_path(path)).collect(),
        }
    }
}

/// Returns a client for `url` that uses the workspace's proxy and certificates, and follows no redirect.
pub fn http_client(workspace: &Workspace, url: &str) -> Result<Client, ModelError> {
    get_client(url, &NetworkSettings::from_workspace(workspace, url))
}

/// Clients are cached so that connections are reused. The key is `None` for plain HTTP without a proxy, which
/// loads no certificates.
static CLIENTS: LazyLock<Mutex<HashMap<Option<NetworkSettings>, Client>>> = LazyLock::new(Mutex::default);

pub(super) fn get_client(url: &str, network: &NetworkSettings) -> Result<Client, ModelError> {
    let key = (!url.starts_with("http://") || network.proxy.is_some()).then(|| network.clone());
    if let Some(client) = CLIENTS.lock().get(&key) {
        return Ok(client.clone());
    }
    let client = build_client(key.as_ref())
        .map_err(|error| ModelError::Refused(format!("cannot set up HTTP: {}", format_root_cause(&error))))?;
    CLIENTS.lock().insert(key, client.clone());
    Ok(client)
}

/// Makes the next request read the certificate files again.
pub(super) fn evict_client(network: &NetworkSettings) {
    CLIENTS.lock().remove(&Some(network.clone()));
}

fn build_client(network: Option<&NetworkSettings>) -> reqwest::Result<Client> {
    // This fails only if the embedding program has installed a provider already, which serves as well.
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds with only a C compiler")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let mut builder = Client::builder()
        .no_proxy()
        // A redirect would carry the key to another host.
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(CONNECT_TIMEOUT)
        .user_agent(concat!("agentd/", env!("CARGO_PKG_VERSION")));
    let Some(network) = network else { return builder.tls_certs_only([]).build() };
    if let Some(url) = &network.proxy {
        let bypassed_hosts = NoProxy::from_string(&format!("localhost,127.0.0.0/8,::1,{}", network.no_proxy));
        builder = builder.proxy(Proxy::all(url)?.no_proxy(bypassed_hosts));
    }
    builder.tls_certs_merge(load_certificates(&network.certificate_paths)).build()
}

/// Skips unreadable files and invalid certificates. If the server needed one of them, the handshake reports that.
fn load_certificates(paths: &[PathBuf]) -> Vec<Certificate> {
    let loaded = paths.iter().flat_map(|path| {
        let (file, directory) = if path.is_dir() { (None, Some(&**path)) } else { (Some(&**path), None) };
        rustls_native_certs::load_certs_from_paths(file, directory).certs
    });
    let valid = loaded.filter(|der| rustls::RootCertStore::empty().add(der.clone()).is_ok());
    valid.filter_map(|der| Certificate::from_der(&der).ok()).collect()
}

/// Returns the message of the innermost source of `error`, which names the actual cause of a network failure.
pub fn format_root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}

pub(super) fn is_certificate_error(error: &(dyn Error + 'static)) -> bool {
    let mut causes = std::iter::successors(Some(error), |&error| match error.downcast_ref::<std::io::Error>() {
        // `io::Error::source` skips the error that it wraps.
        Some(error) => error.get_ref().map(|inner| inner as &(dyn Error + 'static)),
        None => error.source(),
    });
    causes.any(|cause| matches!(cause.downcast_ref(), Some(rustls::Error::InvalidCertificate(_))))
}
